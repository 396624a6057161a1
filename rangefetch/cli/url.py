"""`rangefetch url`."""

import click

from rangefetch import schemes
from rangefetch.cli.options import socket_option
from rangefetch.client.client import Client
from rangefetch.client.control import hello
from rangefetch.config_files import load_settings
from rangefetch.errors import Invalid, Unavailable
from rangefetch.supervisor.redirects import reachable
from rangefetch.urls import RESERVED, to_route


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@socket_option
def url(urls: tuple[str, ...], socket: str | None) -> None:
    """Print the address to give a loader in place of each URL."""
    daemon = hello(socket)
    sources = daemon["sources"] if daemon else []
    routes = [to_route(text, sources, daemon.get("literal", ()) if daemon else ()) for text in urls]
    if daemon:
        listen = Client(socket).control.status()["listen"]
    else:
        listen = [f"http://{address}"] if (address := load_settings({}).listen) else []
    if not listen:
        raise Unavailable("the daemon has no TCP listener, so a loader has no address to use. Start it with --listen.")
    names = [route.split("/")[1] for route in routes]
    if daemon and (unknown := set(names).difference(RESERVED, schemes.PUBLIC, sources)):
        raise Invalid(
            f"the daemon has no source called '{min(unknown)}'. Expected a --source, or {schemes.in_words()}."
        )
    for name, route in zip(names, routes, strict=True):
        if schemes.of(name).literal:  # Loaders expand brace ranges themselves.
            route = route.replace("%7B", "{").replace("%7D", "}")
        click.echo(reachable(listen[0]) + route)
