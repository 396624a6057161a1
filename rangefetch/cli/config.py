"""`rangefetch config`."""

from dataclasses import replace
from typing import Any

import click

from rangefetch import config_view
from rangefetch.cache.default_folder import candidates
from rangefetch.cli.phrases import table
from rangefetch.cli.serve import serve_options
from rangefetch.client.client import Client
from rangefetch.config import Settings
from rangefetch.config_files import load_lock, load_settings
from rangefetch.errors import Invalid, printable


@click.command()
@click.option("--running", is_flag=True, help="Print the settings that the running daemon has now.")
@serve_options
def config(running: bool, **flags: Any) -> None:
    """Check the settings that `serve` would have, and print them without secrets.

    Each setting is shown with the flag, variable or file that it comes from. The exit status is 2 if a setting is bad.
    """
    if not running:
        rows = config_view.rows(_checked(load_settings(flags)))
    elif given := [name for name, value in flags.items() if value and name != "socket"]:
        raise Invalid(
            f"--running asks the daemon for its settings, so it cannot go with --{given[0].replace('_', '-')}"
        )
    else:
        with Client(flags["socket"]) as client:
            rows = client.control.settings()
    for line in table([("SETTING", "FROM", "VALUE"), *rows]):
        click.echo(printable(line, 4000))


def _checked(settings: Settings) -> Settings:
    from rangefetch.server.validation import validate  # It is slow to load, and `--help` loads every command.

    validate(settings)
    load_lock(settings)
    if "cache_dirs" in settings.given_by:
        return settings
    return replace(settings, cache_dirs=(candidates(settings.cache_dirs[0])[0],))
