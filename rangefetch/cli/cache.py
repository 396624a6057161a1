"""`rangefetch cache`."""

import json

import click

from rangefetch.cli.options import socket_option
from rangefetch.cli.phrases import counted
from rangefetch.cli.progress import Activity, Progress
from rangefetch.errors import Invalid, printable
from rangefetch.supervisor.temporary import with_cache
from rangefetch.units import format_size

_prefixes = click.argument("prefixes", metavar="[URL or PREFIX]...", nargs=-1)


def _scanning() -> Activity:
    return Activity("Scanning", lambda: "going through the cache")


@click.group()
def cache() -> None:
    """List, remove, verify or unpin what is cached."""


@cache.command()
@_prefixes
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@socket_option
def ls(prefixes: tuple[str, ...], as_json: bool, socket: str | None) -> None:
    """List cached objects, each with its space on disk and its whole size."""
    with with_cache(socket) as client, _scanning():
        objects = client.control.cached(prefixes)
    if as_json:
        return click.echo(json.dumps(objects))
    for found in objects:
        sizes = f"{format_size(found['on_disk']):>10} of {format_size(found['size']):>10}"
        click.echo(f"{sizes}  {'pinned' if found['pinned'] else '':6}  {printable(found['url'], 2000)}")
    click.echo(f"{counted(len(objects), 'object')}, {format_size(sum(found['on_disk'] for found in objects))} on disk")


@cache.command()
@_prefixes
@click.option("--all", "everything", is_flag=True, help="Remove everything that is not pinned.")
@socket_option
def rm(prefixes: tuple[str, ...], everything: bool, socket: str | None) -> None:
    """Remove objects from the cache. Objects that a pin or a job holds stay."""
    if bool(prefixes) == everything:
        raise Invalid("name the URLs or prefixes to remove, or else pass --all")
    with with_cache(socket) as client, Activity("Removing", lambda: "going through the cache"):
        done = client.control.remove(prefixes)
    click.echo(f"Removed {counted(done['removed'], 'object')}, {format_size(done['freed'])}.")
    if done["pinned"]:
        click.echo(f"Kept {counted(done['pinned'], 'object')} that a pin or a job holds: see `rangefetch cache unpin`.")


@cache.command()
@_prefixes
@socket_option
def verify(prefixes: tuple[str, ...], socket: str | None) -> None:
    """Compare every cached page with its checksum.

    Damaged pages are dropped, and a running daemon fetches them again. The exit status is 1 if there were any.
    """
    checked, damaged = 0, list[str]()
    with with_cache(socket) as client:
        with _scanning():
            objects = client.control.cached(prefixes)
        with Progress("Verifying", sum(found["on_disk"] for found in objects)) as progress:
            for result in client.control.verify(objects):
                checked += result["checked"]
                damaged += result["damaged"]
                progress.update(checked)
    for url in damaged:
        click.echo(f"damaged: {printable(url, 2000)}")
    click.echo(
        f"Checked {format_size(checked)} in {counted(len(objects), 'object')}: {len(damaged)} had damaged pages."
    )
    if damaged:
        raise SystemExit(1)


@cache.command()
@click.argument("name")
@socket_option
def unpin(name: str, socket: str | None) -> None:
    """End a pin. Its files stay cached until their room is needed.

    `rangefetch jobs` lists the pins. Only a pin's owner, the daemon's user or root may end it.
    """
    with with_cache(socket) as client:
        pin = client.control.unpin(name)
    click.echo(f"Unpinned '{pin['name']}': {counted(pin['files'], 'file')}, {format_size(pin['bytes'])} on disk.")
