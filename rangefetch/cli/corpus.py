"""The arguments and options that prefetch, get, check and lock share."""

import contextlib
import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import click

from rangefetch.cli.progress import Activity, Progress
from rangefetch.corpus import Corpus, Shard, Store, locks, read_corpus
from rangefetch.corpus.documents import BadIndex
from rangefetch.corpus.first_page import named_as_a_list
from rangefetch.corpus.locations import is_remote, show
from rangefetch.digests import Digests
from rangefetch.errors import Error, Invalid
from rangefetch.formats.table import FORMATS
from rangefetch.supervisor.temporary import connected

Command = TypeVar("Command", bound=Callable[..., Any])

CORPUS_HELP = """\b
CORPUS is any of:
  a URL or a local path        https://host/part-0.npy
  braces and :: lists          'https://host/part-{000..127}.tar::s3://bucket/extra.tar'
  a prefix, folder or glob     s3://bucket/train/  's3://bucket/train/**/*.npy'
  a list, one on each line     shards.txt, its URL, or - for standard input
  a table or sums              shards.csv, shards.jsonl, SHA256SUMS; any list may be gzipped
  a Megatron blend list        blend.txt
  a lock                       data.lock
  an index                     of wids, MDS or litdata, or a Levanter ledger
  an OLMo config               config.yaml
  an OLMo-core mix             mix.txt --mix-base URL --tokenizer NAME
"""
"""For a command's `epilog`."""


def corpus_arguments(command: Command) -> Command:
    """Passes `corpus: tuple[str, ...]`, `mix_base: str | None` and `tokenizer: str | None`."""
    for decorate in (
        click.option("--tokenizer", metavar="NAME", help="Fills the {TOKENIZER} slot of an OLMo-core mix."),
        click.option("--mix-base", metavar="URL", help="Where the relative paths of a list or a mix start."),
        click.argument("corpus", nargs=-1, required=True),
    ):
        command = decorate(command)
    return command


def scan_options(command: Command) -> Command:
    """Passes `vocab_size: int | None` and `max_length: int | None`."""
    for flag, meaning in (
        ("--max-length", "Find MDS and litdata samples over N tokens."),
        ("--vocab-size", "Scan every token for ids outside 0 to N-1."),
    ):
        command = click.option(flag, metavar="N", type=click.IntRange(min=1), help=meaning)(command)
    return command


def open_store(socket: str | None) -> Store:
    """A context manager that reaches the daemon, or starts a temporary one, only once a URL is touched.

    The origin confirms each cached file before its first use.
    """
    return Store(lambda: connected(socket), current=True)


def read_showing_progress(
    arguments: Sequence[str], store: Store, on_bad_index: BadIndex | None, **mix: str | None
) -> Corpus:
    with Activity("Preparing", store.describe):
        corpus = read_corpus(arguments, store, FORMATS, on_bad_index, **mix)
        if corpus.relative and _are_missing(corpus.relative, store):
            click.echo(
                f"warning: the list has relative names, and no such file is beside it: {first_of(corpus.relative)}. "
                "Say where they start with --mix-base URL.",
                err=True,
            )
    if store.left_out:
        click.echo(f"Left out what tools leave beside shards: {first_of(list(store.left_out))}.", err=True)
    if corpus.unread:
        click.echo(
            f"warning: this is text, but no list, index or config that rangefetch knows: {first_of(corpus.unread)}. "
            "It is taken as data, and any files that it names are left out. "
            "To name those, give their folder, a pattern, or a list with one on each line.",
            err=True,
        )
    algorithms = {algorithm for file in (*corpus.shards, *corpus.indexes) for algorithm, _ in file.all_digests}
    if unknown := Digests((algorithm, "") for algorithm in algorithms).unknown:
        click.echo(
            f"warning: rangefetch cannot compute {' or '.join(sorted(unknown))}, so those digests are not compared.",
            err=True,
        )
    return corpus


def _are_missing(locations: Sequence[str], store: Store) -> bool:
    """A few remote files stand for all. Only a command that needs its origin anyway asks for them."""
    if not is_remote(locations[0]):
        return not any(map(os.path.lexists, locations))
    with contextlib.suppress(Error):
        return store.current and not any(
            map(store.exists, {locations[0], locations[len(locations) // 2], locations[-1]})
        )
    return False


def not_remote(file: Shard, corpus: Corpus) -> Invalid:
    """Why a command that needs URLs cannot use a local file, which may have been meant as a list."""
    if not os.path.lexists(file.location):
        return Invalid(f"{file.shown} is neither a URL nor a file that exists")
    if file.location in corpus.unread or (not file.source and named_as_a_list(file.location)):
        return Invalid(f"{file.shown} is damaged, or is no list, index or config in a form that rangefetch knows")
    return Invalid(f"{file.shown} is a local file. Name its URL, or a source such as --source NAME=file:///FOLDER.")


def require_remote(corpus: Corpus) -> None:
    if local := next((file for file in (*corpus.shards, *corpus.indexes) if not file.remote), None):
        raise not_remote(local, corpus)


def first_of(locations: Sequence[str]) -> str:
    return show(locations[0]) + (f" and {len(locations) - 1:,} more" if len(locations) > 1 else "")


def unlike_the_lock(corpus: Corpus, store: Store, *, at_origin: bool = False) -> dict[str, Error]:
    """As `locks.differences`. Empty if the corpus has no lock."""
    files = locks.locked_files(corpus)
    with Progress("Comparing with the lock", files=len(files)) as progress:
        return locks.differences(files, store, progress, at_origin=at_origin)
