"""`rangefetch serve`."""

import signal
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import click

from rangefetch import config
from rangefetch.config_files import load_settings
from rangefetch.supervisor.linger import fork_daemon

F = TypeVar("F", bound=Callable[..., Any])


def serve_options(command: F) -> F:
    """The daemon's flags. Their values go to `load_settings`."""
    options = []
    for name, option in config.OPTIONS.items():
        text = option.help + (f" [default: {option.default}]" if option.default else "")
        kind: dict[str, Any] = {"metavar": option.metavar} if option.metavar else {"is_flag": True, "default": None}
        options.append(click.option(f"--{name.replace('_', '-')}", help=text, **kind))
    options[2:2] = [click.option("--no-listen", is_flag=True, help="Serve the Unix socket only.")]
    options[9:9] = [
        click.option(
            "--source",
            multiple=True,
            metavar="NAME=URL",
            help="Serve URL/PATH as /NAME/PATH. The same name again adds a mirror.",
        ),
        click.option(
            "--allow",
            multiple=True,
            metavar="PREFIX",
            help="Serve this prefix over TCP, with the daemon's credentials. "
            "With any --allow or --source, TCP serves nothing else.",
        ),
        click.option("--config", metavar="FILE.toml", help="Read settings from a file."),
    ]
    for decorate in reversed(options):
        command = decorate(command)
    return command


@click.command()
@serve_options
@click.option(
    "--linger",
    is_flag=True,
    help="For a service manager: on SIGTERM, exit at once and leave a process to finish the replies under way.",
)
@click.option("--temporary", is_flag=True, hidden=True)
def serve(linger: bool, temporary: bool, **flags: Any) -> None:
    """Run the daemon.

    Each setting is also a variable (--max-size is RANGEFETCH_MAX_SIZE) and a key of the config file (max_size).
    A flag beats a variable, which beats the file. SIGHUP does what `rangefetch reload` does.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until the daemon can act on it.
    settings = load_settings(flags)
    parent = fork_daemon() if linger else None
    from rangefetch.server import daemon  # It is slow to load, and `--help` loads every command.

    daemon.run(settings, partial(load_settings, flags, again=True), parent, temporary=temporary)
