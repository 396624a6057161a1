"""`rangefetch cat`."""

import sys

import click

from rangefetch import urls
from rangefetch.cli.options import socket_option
from rangefetch.cli.phrases import warn_unconfirmed
from rangefetch.errors import Invalid, OutOfRange, printable
from rangefetch.ranges import parse_range
from rangefetch.supervisor.temporary import connected


@click.command()
@click.argument("url")
@click.option(
    "--range",
    "span",
    metavar="FIRST-LAST",
    help="Only these bytes, both ends included, as in HTTP: 0-99, 100- or -100.",
)
@socket_option
def cat(url: str, span: str | None, socket: str | None) -> None:
    """Write an object, or a range of it, to standard output."""
    urls.normalize(url)
    wanted = None if span is None else parse_range(f"bytes={span.strip().removeprefix('bytes=')}")
    if span is not None and wanted is None:
        raise Invalid(f"--range '{printable(span)}' is not of the form FIRST-LAST, FIRST- or -COUNT")
    with connected(socket) as client:
        if client.control.versions("confirm", [url])[0].get("confirmed") is False:
            warn_unconfirmed(urls.redact(url))
        size = client.size(url)
        try:
            start, end = wanted.clip(size) if wanted else (0, size)
        except OutOfRange as error:
            raise OutOfRange(f"{urls.redact(url)}: {error}") from None
        sys.stdout.buffer.writelines(client.stream(url, start, end - start))
        sys.stdout.buffer.flush()
