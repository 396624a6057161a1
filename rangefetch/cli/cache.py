"""`rangefetch cache`."""

import json
from typing import Any

import click

from rangefetch.cli.connect import socket_option, with_cache
from rangefetch.cli.progress import counted
from rangefetch.cli.unpin import unpin
from rangefetch.client.client import Client
from rangefetch.errors import Invalid, printable
from rangefetch.units import format_size

_prefixes = click.argument("prefixes", metavar="[URL or PREFIX]...", nargs=-1)
_VERIFY_AT_ONCE = 256 * 1024 * 1024


@click.group()
def cache() -> None:
    """List, remove, verify or unpin what is cached."""


cache.add_command(unpin)


def _objects(client: Client, prefixes: tuple[str, ...]) -> list[dict[str, Any]]:
    found: list[dict[str, Any]] = client._channel.call("POST", "/-/cache-ls", {"prefixes": prefixes})["objects"]
    return found


def _count(number: int) -> str:
    return counted(number, "object")


@cache.command()
@_prefixes
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@socket_option
def ls(prefixes: tuple[str, ...], as_json: bool, socket: str | None) -> None:
    """List cached objects: what each takes on disk, and its whole size."""
    with with_cache(socket) as client:
        objects = _objects(client, prefixes)
    if as_json:
        return click.echo(json.dumps(objects))
    for found in objects:
        sizes = f"{format_size(found['on_disk']):>10} of {format_size(found['size']):>10}"
        click.echo(f"{sizes}  {'pinned' if found['pinned'] else '':6}  {printable(found['url'], 2000)}")
    click.echo(f"{_count(len(objects))}, {format_size(sum(found['on_disk'] for found in objects))} on disk")


@cache.command()
@_prefixes
@click.option("--all", "everything", is_flag=True, help="Remove everything that is not pinned.")
@socket_option
def rm(prefixes: tuple[str, ...], everything: bool, socket: str | None) -> None:
    """Remove objects from the cache. Pinned ones stay."""
    if bool(prefixes) == everything:
        raise Invalid("name the URLs or prefixes to remove, or else pass --all")
    with with_cache(socket) as client:
        done = client._channel.call("POST", "/-/cache-rm", {"prefixes": prefixes})
    click.echo(f"Removed {_count(done['removed'])}, {format_size(done['freed'])}.")
    if done["pinned"]:
        click.echo(f"Kept {_count(done['pinned'])} that a pin or a job holds: see `rangefetch cache unpin`.")


@cache.command()
@_prefixes
@socket_option
def verify(prefixes: tuple[str, ...], socket: str | None) -> None:
    """Check every cached page against its sum.

    Damaged pages are dropped, and a running daemon fetches them again. The exit status is 1 if there were any.
    """
    checked, damaged = 0, 0
    with with_cache(socket) as client:
        objects = _objects(client, prefixes)
        batch, weight = [], 0
        for found in objects:
            batch.append(found["etag"])
            weight += found["on_disk"] + 256 * 1024
            if weight >= _VERIFY_AT_ONCE or found is objects[-1]:
                result = client._channel.call("POST", "/-/cache-verify", {"etags": batch})
                checked, damaged, batch, weight = (
                    checked + result["checked"],
                    damaged + len(result["damaged"]),
                    [],
                    0,
                )
                for url in result["damaged"]:
                    click.echo(f"damaged: {printable(url, 2000)}")
    click.echo(f"Checked {format_size(checked)} in {_count(len(objects))}: {damaged} had damaged pages.")
    if damaged:
        raise SystemExit(1)
