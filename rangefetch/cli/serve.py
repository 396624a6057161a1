"""`rangefetch serve`."""

import signal
from collections.abc import Callable, Container
from functools import partial
from typing import Any, TypeVar

import click

from rangefetch import config
from rangefetch.child import Parent
from rangefetch.config_files import load_settings
from rangefetch.server import listeners
from rangefetch.supervisor.linger import linger

F = TypeVar("F", bound=Callable[..., Any])


def serve_options(command: F, shown: Container[str] | None = None) -> F:
    """The daemon's flags. Their values go to `load_settings`. The help has those that are `shown`, or else all."""
    options = []

    def flag(name: str, **details: Any) -> Callable[[F], F]:
        return click.option(f"--{name.replace('_', '-')}", hidden=shown is not None and name not in shown, **details)

    for name, option in config.OPTIONS.items():
        text = option.help + (f" [default: {option.default}]" if option.default else "")
        kind: dict[str, Any] = {"metavar": option.metavar} if option.metavar else {"is_flag": True, "default": None}
        options.append(flag(name, help=text, multiple=option.repeats, **kind))
    options[2:2] = [flag("no_listen", is_flag=True, help="Serve the Unix socket only.")]
    options[9:9] = [
        flag(
            "source",
            multiple=True,
            metavar="NAME=URL",
            help="Serve URL/PATH as /NAME/PATH. Repeat a name to add a mirror.",
        ),
        flag(
            "allow",
            multiple=True,
            metavar="PREFIX",
            help="Serve this prefix over TCP, with the daemon's credentials. "
            "With any --allow or --source, TCP serves nothing else.",
        ),
        flag("config", metavar="FILE.toml", help="Read settings from a file."),
    ]
    for decorate in reversed(options):
        command = decorate(command)
    return command


@click.command()
@serve_options
@click.option(
    "--linger",
    "lingers",
    is_flag=True,
    help="For a service manager: on SIGTERM, exit at once and leave a process to finish the replies under way.",
)
@click.option("--temporary", is_flag=True, hidden=True)
@click.option("--supervised", is_flag=True, hidden=True)
def serve(lingers: bool, temporary: bool, supervised: bool, **flags: Any) -> None:
    """Run the daemon.

    Each setting is also a variable (--max-size is RANGEFETCH_MAX_SIZE) and a key of the config file (max_size).
    A flag beats a variable, which beats the file. SIGHUP does what `rangefetch reload` does.
    """
    signal.signal(signal.SIGHUP, signal.SIG_IGN)  # Until the daemon can act on it.
    if supervised or temporary:
        with Parent() as parent:
            flags, passed = parent.receive().body if supervised else (flags, ())
            _serve(flags, listeners.adopt(passed), parent, temporary, supervised)
    elif lingers:
        raise SystemExit(linger(partial(_serve, flags, listeners.inherit())))
    else:
        _serve(flags, listeners.inherit(), None)


def _serve(
    flags: dict[str, Any],
    inherited: listeners.Listeners,
    parent: Parent | None,
    temporary: bool = False,
    supervised: bool = False,
) -> None:
    settings = load_settings(flags)
    from rangefetch.server import daemon  # It is slow to load, and `--help` loads every command.

    daemon.run(
        settings,
        partial(load_settings, flags, again=True),
        inherited,
        parent,
        temporary=temporary,
        shares_node=supervised,
    )
