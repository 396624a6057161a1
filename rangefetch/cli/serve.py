"""`rangefetch serve`."""

import codecs
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import click

from rangefetch import config
from rangefetch.config import Settings
from rangefetch.errors import Invalid

F = TypeVar("F", bound=Callable[..., Any])

_MAX_FILE = 4 * 1024 * 1024


def serve_options(command: F) -> F:
    """The daemon's flags. Their values go to `load_settings`."""
    options = []
    for name, option in config.OPTIONS.items():
        text = option.help + (f" [default: {option.default}]" if option.default else "")
        kind: dict[str, Any] = {"metavar": option.metavar} if option.metavar else {"is_flag": True, "default": None}
        options.append(click.option(f"--{name.replace('_', '-')}", help=text, **kind))
    options[2:2] = [click.option("--no-listen", is_flag=True, help="Serve the Unix socket only.")]
    options[8:8] = [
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


def _read_text(path: Path) -> str:
    try:
        with open(path, "rb") as file:
            raw = file.read(_MAX_FILE + 1)
        if len(raw) > _MAX_FILE:
            raise Invalid(f"it is over the limit of {_MAX_FILE} bytes")
        return raw.decode("utf-16" if raw.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) else "utf-8-sig")
    except UnicodeError:
        raise Invalid("it is not UTF-8 text") from None
    except OSError as error:
        raise Invalid(error.strerror or str(error)) from None


def load_settings(flags: Mapping[str, Any]) -> Settings:
    if flags.get("no_listen"):
        if flags.get("listen"):
            raise Invalid("--listen and --no-listen contradict each other")
        flags = {**flags, "listen": "off"}
    file = {}
    if path := flags.get("config") or os.environ.get("RANGEFETCH_CONFIG", "").strip():
        try:
            text = _read_text(Path(os.path.expanduser(path)))
            file = config.parse_file(text.replace("\r\n", "\n").replace("\r", "\n"))
        except Invalid as error:
            raise Invalid(f"the config file {path}: {error}") from None
    settings = config.build(flags, os.environ, file)
    if settings.token_file is not None and (flags.get("token_file") or settings.token is None):
        try:
            settings = replace(settings, token=config.parse_token(_read_text(settings.token_file).strip()))
        except Invalid as error:
            raise Invalid(f"the token file {settings.token_file}: {error}") from None
    return settings


@click.command()
@serve_options
@click.option("--temporary", is_flag=True, hidden=True)
def serve(temporary: bool, **flags: Any) -> None:
    """Run the daemon.

    Each flag is also a variable (--max-size is RANGEFETCH_MAX_SIZE) and a key of the config file (max_size).
    A flag beats a variable, which beats the file.
    """
    settings = load_settings(flags)
    from rangefetch.server import daemon  # It is slow to load, and `--help` loads every command.

    daemon.run(settings, temporary=temporary)
