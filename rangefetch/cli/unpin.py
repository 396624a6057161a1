"""`rangefetch cache unpin`."""

import click

from rangefetch.cli.connect import socket_option, with_cache
from rangefetch.cli.progress import counted
from rangefetch.units import format_size


@click.command()
@click.argument("name")
@socket_option
def unpin(name: str, socket: str | None) -> None:
    """End a pin. Its files stay cached until their room is needed.

    `rangefetch jobs` lists the pins.
    """
    with with_cache(socket) as client:
        pin = client._channel.call("POST", "/-/unpin", {"name": name})
    click.echo(f"Unpinned '{pin['name']}': {counted(pin['files'], 'file')}, {format_size(pin['bytes'])} on disk.")
