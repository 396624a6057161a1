"""The command line's entry: loads one subcommand, and turns errors into a line and an exit status."""

import contextlib
import importlib
import logging
import os
import sys
from typing import NoReturn

from rangefetch import release
from rangefetch.errors import Invalid, printable


def _lacking(error: ModuleNotFoundError) -> NoReturn:
    """An install of the client alone has this command too, but not the packages that it needs."""
    sys.exit(
        f"rangefetch: {error}. The command needs rangefetch's dependencies: "
        "run it from an environment in which it was installed without --no-deps."
    )


if sys.version_info < (3, 11):  # noqa: UP036
    sys.exit(
        f"rangefetch: the command needs Python 3.11 or newer, and this is {sys.version.split()[0]}. Install it in "
        "an environment of its own. The client, the datasets and rangefetch:// do work here."
    )

try:
    import click
except ModuleNotFoundError as error:
    _lacking(error)

_COMMANDS = (
    "run",
    "prefetch",
    "check",
    "lock",
    "mount",
    "get",
    "cat",
    "url",
    "serve",
    "status",
    "jobs",
    "cache",
    "config",
    "reload",
)


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        command: click.Command = getattr(importlib.import_module(f"rangefetch.cli.{cmd_name}"), cmd_name)
        return command


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 110})
@click.version_option(release.VERSION, prog_name="rangefetch", message="%(prog)s %(version)s")
def _group() -> None:
    """Verified, cached byte ranges from HTTP and object stores for training runs.

    To start, put it in front of your trainer: rangefetch run --data s3://BUCKET/PREFIX/ -- torchrun train.py

    The exit status is 0 for success, 1 if the data or a fetch failed, and 2 for wrong usage.
    """


def _fill_closed_streams() -> None:
    """Or the next lock, socket or cache file would get that number. A command under `run` still finds it closed."""
    for name, mode in ("stdin", "r"), ("stdout", "w"), ("stderr", "w"):
        if getattr(sys, name) is None:
            setattr(sys, name, open(os.devnull, mode))  # noqa: SIM115


class _Notices(logging.Handler):
    """It looks standard error up each time, because a progress bar replaces that while it is shown."""

    def emit(self, record: logging.LogRecord) -> None:
        with contextlib.suppress(OSError):
            print(f"rangefetch: {printable(record.getMessage(), 4000)}", file=sys.stderr, flush=True)


def main() -> None:
    _fill_closed_streams()
    logging.basicConfig(handlers=[notices := _Notices()])  # A daemon replaces it with its log.
    notices.addFilter(logging.Filter("rangefetch"))
    logging.getLogger("rangefetch").setLevel(logging.INFO)
    try:
        _group(prog_name="rangefetch")
    except ModuleNotFoundError as error:
        _lacking(error)
    except OSError as error:
        text = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or str(error)
        for line in text.splitlines():
            click.echo(f"rangefetch: {printable(line, 4000)}", err=True)
        try:
            sys.stdout.flush()
        except OSError:  # It is the output that failed, and Python would say so again on its way out.
            os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
        sys.exit(2 if isinstance(error, Invalid) else 1)
