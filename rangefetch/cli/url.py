"""`rangefetch url`."""

import click

from rangefetch import urls as spelling
from rangefetch.cli.connect import socket_option
from rangefetch.client.channel import Channel
from rangefetch.config_files import load_settings
from rangefetch.errors import Invalid, Unavailable


def _base(channel: Channel) -> str:
    """Where the running daemon listens, or else where one would."""
    try:
        listen: list[str] = channel.call("GET", "/-/status")["listen"]
    except Unavailable:
        address = load_settings({}).listen
        listen = [f"http://{address}"] if address else []
    if not listen:
        raise Unavailable("the daemon has no TCP listener, so a loader has no address to use. Start it with --listen.")
    return listen[0].replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@socket_option
def url(urls: tuple[str, ...], socket: str | None) -> None:
    """Print the address to give a loader in place of each URL."""
    routes = [spelling.to_route(text) for text in urls]
    base = _base(channel := Channel(socket, patience=0))
    names = {route.split("/")[1] for route in routes}.difference(spelling.RESERVED)
    if channel.hello and (unknown := names.difference(channel.hello["sources"])):
        raise Invalid(f"the daemon has no source called '{min(unknown)}'. Expected http, https, s3, hf or a --source.")
    for route in routes:
        click.echo(
            base + route.replace("%7B", "{").replace("%7D", "}") if route.startswith(("/s3/", "/hf/")) else base + route
        )
