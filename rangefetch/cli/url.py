"""`rangefetch url`."""

import contextlib
import os

import click

from rangefetch import schemes
from rangefetch.cli.options import socket_option
from rangefetch.client.client import Client
from rangefetch.client.control import hello
from rangefetch.config import Address
from rangefetch.config_files import load_settings
from rangefetch.errors import Invalid, Unavailable
from rangefetch.supervisor.addresses import is_taken
from rangefetch.tcp_owners import TcpOwners
from rangefetch.urls import RESERVED, to_route


@click.command()
@click.argument("urls", metavar="URL...", nargs=-1, required=True)
@socket_option
def url(urls: tuple[str, ...], socket: str | None) -> None:
    """Print the address to give a loader in place of each URL."""
    daemon = hello(socket)
    sources, secret_step = daemon["sources"] if daemon else [], ""
    routes = [to_route(text, daemon["literal"] if daemon else ()) for text in urls]
    if daemon:
        with Client(socket) as client:
            listen, secret_step = client.control.status()["listen"], client.control.secret_step
    elif address := load_settings({}).listen:
        _require_not_anothers(address)
        listen = [f"http://{address}"]
    else:
        listen = []
    if not listen:
        raise Unavailable("the daemon has no TCP listener, so a loader has no address to use. Start it with --listen.")
    names = [route.split("/")[1] for route in routes]
    if daemon and (unknown := set(names).difference(RESERVED, sources)):
        raise Invalid(
            f"the daemon has no source called '{min(unknown)}'. Expected a --source, or {schemes.in_words()}."
        )
    for name, route in zip(names, routes, strict=True):
        if schemes.of(name).literal:  # Loaders expand brace ranges themselves.
            route = route.replace("%7B", "{").replace("%7D", "}")
        click.echo(_reachable(listen[0]) + secret_step + route)


def _reachable(url: str) -> str:
    """Where a process on this host reaches a listener, which may be bound to every address."""
    return url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


def _require_not_anothers(address: Address) -> None:
    with contextlib.closing(TcpOwners()) as owners:
        if is_taken(address) and owners.of_listener(address) != os.geteuid():
            raise Unavailable(
                f"no daemon of yours is running, and another user's program has {address}. If that is the system's "
                "daemon, set RANGEFETCH_SOCKET to its socket. Otherwise start yours with another --listen, or use "
                "`rangefetch run`."
            )
