"""`rangefetch status`."""

import contextlib
import json
import time
from collections import deque
from collections.abc import Iterator

import click
from rich.console import Console, RenderableType
from rich.live import Live
from rich.text import Text

from rangefetch.cli.options import socket_option
from rangefetch.cli.status_view import view
from rangefetch.client.control import poll_status
from rangefetch.errors import Error
from rangefetch.protocol import sockets
from rangefetch.protocol.messages import DaemonStatus

_TIMEOUT = 8.0
_INTERVAL = 1.0
_RATE_READINGS = 5  # Clients report their direct reads in batches, so a single second would flicker.


@click.command()
@click.option("--json", "as_json", is_flag=True, help="Print JSON; with --watch, one line a second.")
@click.option("--watch", is_flag=True, help="Keep the display up to date, with rates, until Ctrl-C.")
@socket_option
def status(socket: str | None, as_json: bool, watch: bool) -> None:
    """Show what the daemon is doing, and the latest failures."""
    path = sockets.socket_path(socket)
    first = poll_status(path, _TIMEOUT)
    console = Console(highlight=False)
    if not console.is_terminal:
        console.width = max(console.width, 200)  # So that a URL stays in one piece for grep.
    if watch:
        with contextlib.suppress(KeyboardInterrupt):
            _watch(console, _readings(path, first), as_json)
    elif as_json:
        click.echo(json.dumps(first, indent=2))
    else:
        _print(console, view(first))


def _print(console: Console, shown: RenderableType) -> None:
    with console.capture() as capture:
        console.print(shown)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()), color=True)


def _readings(path: str, first: DaemonStatus) -> Iterator[DaemonStatus | Error]:
    yield first
    while True:
        time.sleep(_INTERVAL)
        try:
            yield poll_status(path, _TIMEOUT)
        except Error as error:
            yield error


def _frames(readings: Iterator[DaemonStatus | Error]) -> Iterator[RenderableType]:
    earlier: deque[DaemonStatus] = deque(maxlen=_RATE_READINGS)
    for reading in readings:
        if isinstance(reading, Error):
            earlier.clear()
            yield Text(f"Waiting: {reading}", "bold red")
            continue
        if earlier and earlier[-1]["pid"] != reading["pid"]:
            earlier.clear()
        yield view(reading, earlier[0] if earlier else None, brief=True)
        earlier.append(reading)


def _watch(console: Console, readings: Iterator[DaemonStatus | Error], as_json: bool) -> None:
    if as_json:
        for reading in readings:
            failed = isinstance(reading, Error)
            click.echo(f"rangefetch: {reading}" if failed else json.dumps(reading), err=failed)
    elif console.is_terminal and not console.is_dumb_terminal:
        with Live(console=console, screen=True, auto_refresh=False) as live:
            for frame in _frames(readings):
                live.update(frame, refresh=True)
    else:
        for frame in _frames(readings):
            _print(console, frame)
            click.echo()
