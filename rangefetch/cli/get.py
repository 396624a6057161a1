"""`rangefetch get`."""

import click

from rangefetch.cli.corpus import (
    CORPUS_HELP,
    corpus_arguments,
    first_of,
    open_store,
    read_showing_progress,
    unlike_the_lock,
)
from rangefetch.cli.options import socket_option
from rangefetch.cli.phrases import counted, warn_unconfirmed
from rangefetch.cli.progress import Activity, Progress
from rangefetch.corpus.download import download_corpus
from rangefetch.corpus.locations import show
from rangefetch.corpus.served_names import with_served_names
from rangefetch.units import format_size


@click.command(epilog=CORPUS_HELP)
@corpus_arguments
@click.option(
    "-o", "--output", required=True, metavar="DIR", type=click.Path(file_okay=False), help="The folder to write into."
)
@click.option("--overwrite", is_flag=True, help="Also replace files that get did not write, or that were edited since.")
@socket_option
def get(corpus: tuple[str, ...], output: str, overwrite: bool, socket: str | None, **mix: str | None) -> None:
    """Write a corpus into a folder as complete, verified files.

    Run it again to resume: finished files stay, and unfinished ones go on where they stopped.
    """
    failures: list[str] = []
    with open_store(socket) as store:
        found = read_showing_progress(corpus, store, lambda _, error: failures.append(str(error)), **mix)
        changed = unlike_the_lock(found, store)
        with Activity("Preparing", lambda: "asking for the files' names"):
            found, nameless = with_served_names(found, store)
        with Progress("Getting", files=len(found.shards) + len(found.indexes)) as progress:
            outcomes = download_corpus(found, store, output, progress, nameless | changed, overwrite=overwrite)
    if store.unconfirmed:
        warn_unconfirmed(first_of(sorted(store.unconfirmed)))
    failures += (outcome.failure for outcome in outcomes if outcome.failure)
    for failure in failures:
        click.echo(f"failed: {failure}", err=True)
    written = [outcome.size for outcome in outcomes if outcome.written]
    parts = [f"Wrote {counted(len(written), 'file')} ({format_size(sum(written))}) to {show(output)}"]
    if kept := sum(not (outcome.written or outcome.failure) for outcome in outcomes):
        parts.append(f"{kept:,} already there")
    if failures:
        parts.append(f"{len(failures):,} failed")
    click.echo("; ".join(parts) + ".")
    if failures:
        raise SystemExit(1)
