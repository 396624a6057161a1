"""`rangefetch lock`."""

import collections
import os

import click

from rangefetch.cli.corpus import CORPUS_HELP, corpus_arguments, open_store, read_showing_progress, require_remote
from rangefetch.cli.options import socket_option
from rangefetch.cli.phrases import by_count, counted
from rangefetch.cli.progress import Progress
from rangefetch.corpus import locking
from rangefetch.corpus.locations import is_remote, show
from rangefetch.errors import Invalid
from rangefetch.protocol.lock import lines, sequence
from rangefetch.units import format_size


@click.command(epilog=CORPUS_HELP)
@corpus_arguments
@click.option(
    "-o", "--output", required=True, metavar="FILE", type=click.Path(dir_okay=False), help="The lock to write."
)
@click.option("--checksums", is_flag=True, help="Read every file, for its SHA-256 and a tar's number of samples.")
@socket_option
def lock(corpus: tuple[str, ...], output: str, checksums: bool, socket: str | None, **mix: str | None) -> None:
    """Record which version each file of a corpus has now.

    The lock can be given as a CORPUS, and `run --locked` serves only its versions. If the output file is a lock
    already, the differences are listed.
    """
    if is_remote(output) or not os.path.isdir(os.path.dirname(output) or "."):
        raise Invalid(f"-o {show(output)}: the lock must go into a local folder that exists")
    with open_store(socket) as store:
        earlier = locking.read_earlier(output, store)
        found = read_showing_progress(corpus, store, None, **mix)
        require_remote(found)
        if store.has_listed and (held := store.client.control.status()["locked"]):
            click.echo(
                f"warning: the daemon lists the folders in {held} from that lock, so new files in them are not found. "
                "To find them, use a daemon that has no --locked.",
                err=True,
            )
        with Progress("Locking", files=len(found.shards) + len(found.indexes)) as progress:
            recorded = locking.record(found, store, earlier or {}, progress)
        if checksums and not recorded.failures:
            unread = [recorded.files[location].size for location in locking.unread(recorded)]
            with Progress("Reading", sum(unread), files=len(unread)) as progress:
                locking.add_checksums(recorded, store, progress)
    for failure in recorded.failures:
        click.echo(f"failed: {failure}", err=True)
    if recorded.failures:
        click.echo(f"{show(output)} was not written.", err=True)
        raise SystemExit(1)
    files = sorted(locking.in_order(recorded, found), key=lambda file: file.url)
    locking.write(output, lines(files))
    summary = (
        f"Locked {counted(len(files), 'file')} ({format_size(sum(file.size for file in files))}) in {show(output)}"
    )
    if earlier is not None:
        kinds = collections.Counter[str]()
        for kind, url in locking.changes(earlier, files):
            click.echo(f"{kind}: {show(url)}")
            kinds[kind] += 1
        same_order = sequence(list(earlier.values())) == sequence(files)
        summary += f": {by_count(kinds) or ('nothing differs' if same_order else 'their order differs')}"
    click.echo(f"{summary}.")
