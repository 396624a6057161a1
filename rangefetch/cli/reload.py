"""`rangefetch reload`."""

import click

from rangefetch.cli.options import socket_option
from rangefetch.client.client import Client
from rangefetch.errors import Invalid


@click.command()
@socket_option
def reload(socket: str | None) -> None:
    """Have the daemon read its config, tokens and certificates again.

    No connection is dropped. If the settings are bad, nothing changes and the exit status is 2.
    """
    with Client(socket) as client:
        try:
            done = client.control.reload()
        except Invalid as error:
            raise Invalid(f"nothing was changed: {error}") from None
    click.echo(f"Reloaded. Changed: {', '.join(done['changed']) or 'none'}.")
    if done["needs_restart"]:
        click.echo(f"A restart is needed for: {', '.join(done['needs_restart'])}.")
