"""`rangefetch check`."""

import collections
import contextlib
import dataclasses
import json
import sys
from collections.abc import Iterator
from typing import Any

import click
import numpy as np

from rangefetch.check import Finding, Options, Report, Severity, check_corpus
from rangefetch.check.run import files_to_check, reads_through, sample_of
from rangefetch.cli.corpus import (
    CORPUS_HELP,
    corpus_arguments,
    open_store,
    read_showing_progress,
    scan_options,
    unlike_the_lock,
)
from rangefetch.cli.options import socket_option
from rangefetch.cli.phrases import counted
from rangefetch.cli.progress import Progress
from rangefetch.corpus import Corpus, Shard, Store
from rangefetch.corpus.meter import measure
from rangefetch.errors import Error, printable
from rangefetch.formats.table import FORMATS
from rangefetch.units import format_size

_SHOWN = 20
"""Findings of one kind in the summary. One mistake in a config can be a finding on each of 10,000 shards."""
_MUCH = 4 << 30
_USUAL_SAMPLE = 8
_COLOURS = {Severity.ERROR: "red", Severity.WARNING: "yellow", Severity.UNCHECKED: "cyan", Severity.REPAIRED: "green"}


def parse_token_dtype(context: click.Context, option: click.Parameter, value: str | None) -> np.dtype[Any] | None:
    if value is None:
        return None
    name = value.strip().lower().rpartition(".")[2]  # np.uint16 and torch.int32 too.
    try:
        dtype = np.dtype(name)
    except (TypeError, ValueError, SyntaxError):
        dtype = None
    if dtype is None or dtype.kind not in "iu":
        raise click.BadParameter(f"'{printable(value)}' is not an integer dtype, such as uint16 or uint32.")
    return dtype


@click.command(epilog=CORPUS_HELP)
@corpus_arguments
@click.option(
    "--dtype", metavar="T", callback=parse_token_dtype, help="The dtype of tokens with no header, such as uint16."
)
@scan_options
@click.option("--structure-only", is_flag=True, help="Skip all digests, and an OLMo config's token scan.")
@click.option("--headers-only", is_flag=True, help="Read only headers. Files that must be read whole stay unchecked.")
@click.option("--sample", metavar="N", type=click.IntRange(min=1), help="Check only N files, spread over the corpus.")
@click.option(
    "--all",
    "everything",
    is_flag=True,
    help="Compare every checksum that a store gives, however large the download, and do not ask.",
)
@click.option("--strict", is_flag=True, help="Also exit with 1 for a warning, or a file that was not checked.")
@click.option(
    "--wids-cache",
    "loader_cache",
    metavar="DIR",
    type=click.Path(exists=True, file_okay=False),
    help="wids' cache folder.  [default: $WIDS_CACHE, or /tmp/_wids_cache]",
)
@click.option("--repair", is_flag=True, help="Replace the files in wids' cache that differ from the index.")
@click.option("--json", "as_json", is_flag=True, help="Print the report as JSON.")
@socket_option
def check(
    corpus: tuple[str, ...],
    mix_base: str | None,
    tokenizer: str | None,
    sample: int | None,
    everything: bool,
    strict: bool,
    as_json: bool,
    socket: str | None,
    **settings: Any,
) -> None:
    """Find bad shards before a run does.

    The exit status is 1 if any finding is an error. Local files need no daemon.
    """
    options, mix = Options(**settings), {"mix_base": mix_base, "tokenizer": tokenizer}
    if (options.structure_only or options.headers_only) and options.scans_samples:
        flag = "--headers-only" if options.headers_only else "--structure-only"
        raise click.UsageError(f"{flag} rules out the scan that --vocab-size and --max-length ask for.")
    bad_indexes: list[Finding] = []
    with open_store(socket) as store:
        found = read_showing_progress(
            corpus, store, lambda location, error: bad_indexes.append(Finding.bad_index(location, error)), **mix
        )
        chosen = sample_of(found, sample) if sample else found
        changed = unlike_the_lock(chosen, store, at_origin=True)
        choice = (
            "headers"
            if options.headers_only
            else _offer_less(chosen, store, options, changed, not (everything or sample))
        )
        if choice == "headers":
            options = Options(options.dtype, structure_only=True, loader_cache=options.loader_cache, headers_only=True)
        chosen = sample_of(chosen, _USUAL_SAMPLE) if choice == "sample" else chosen
        if not (everything or options.structure_only or options.headers_only):
            options = dataclasses.replace(options, reads_for_checksum=_may_read_for_checksums(chosen, store, changed))
        with Progress("Checking", files=len(files_to_check(chosen))) as progress:
            report = check_corpus(chosen, store, FORMATS, options, progress, bad_indexes, changed)
    report = dataclasses.replace(report, skipped=len(found.shards) - len(chosen.shards), strict=strict)
    click.echo(json.dumps(report.as_json(), indent=2) if as_json else "\n".join(summary(report)))
    if not report.ok:
        raise SystemExit(1)


def _may_read_for_checksums(corpus: Corpus, store: Store, failed: dict[str, Error]) -> bool:
    """False if that could be a large download."""
    files = [file for file in files_to_check(corpus) if file.remote and not file.all_digests]
    if (total := _total_size(files, store, failed)) <= _MUCH:
        return True
    with contextlib.suppress(Error):  # The check will report it.
        if any(store.digests(file.location) for file in files[:: -(-len(files) // _USUAL_SAMPLE)]):
            click.echo(
                "The store's checksums are compared only for files that are read whole anyway. "
                f"To compare them all, which reads {format_size(total)}, give --all.",
                err=True,
            )
    return False


def _total_size(files: list[Shard], store: Store, failed: dict[str, Error]) -> int:
    with Progress("Sizing", files=len(files)) as progress:
        return sum(size for size in measure(files, store, progress, failed) if isinstance(size, int))


def _offer_less(corpus: Corpus, store: Store, options: Options, failed: dict[str, Error], may_ask: bool) -> str:
    """Before a large download, say so, and ask at a terminal. Returns all, sample or headers."""
    files = [file for file in files_to_check(corpus) if file.remote and reads_through(file, FORMATS, options)]
    if (total := _total_size(files, store, failed)) <= _MUCH:
        return "all"
    click.echo(
        f"This check reads up to {format_size(total)}, in {counted(len(files), 'file')}, and downloads what is not "
        "cached. To read less, give --sample N or --headers-only.",
        err=True,
    )
    if not (may_ask and sys.stdin.isatty() and sys.stderr.isatty()):
        return "all"
    choices = click.Choice(["all", "sample", "headers"], case_sensitive=False)
    return str(
        click.prompt(
            f"Check all, a sample of {_USUAL_SAMPLE} files, or only headers?",
            "headers",
            type=choices,
            show_choices=False,
            err=True,
        )
    )


def summary(report: Report) -> Iterator[str]:
    """The lines for a person, worst findings first."""
    for severity in Severity:
        label = click.style(f"{severity}:", fg=_COLOURS[severity], bold=True)
        counts: collections.Counter[str] = collections.Counter()
        for finding in report.findings:
            if finding.severity is severity:
                counts[finding.code] += 1
                if counts[finding.code] <= _SHOWN:
                    yield f"{label} {finding.where} [{finding.code}]"
                    yield f"  expected {finding.expected}"
                    yield f"  found    {finding.found}"
                    yield f"  {finding.advice}"
        for code, count in counts.items():
            if count > _SHOWN:
                yield f"{label} {count - _SHOWN:,} more of [{code}]; --json lists them all."
    if report.findings:
        yield ""
    formats = ", ".join(f"{count:,} {name}" for name, count in report.formats.items())
    scanned = f"Scanned {counted(report.tokens, 'token')}." if report.tokens else "No token ids were scanned."
    checked = f"Checked {counted(report.files, 'file')}, {format_size(report.size)}"
    yield f"{checked}: {formats}." if formats else f"{checked}."
    for (name, checks), count in collections.Counter((one.format, one.checks) for one in report.checked).items():
        yield f"  {count:,} {name}: {', '.join(checks) or 'nothing'}"
    amounts = (report.samples_counted, "sample"), (report.tokens_counted, "token")
    if held := [counted(count, noun) for count, noun in amounts if count]:
        yield f"Counted {' and '.join(held)}."
    if report.skipped:
        yield f"The sample left out {counted(report.skipped, 'file')}."
    totals = [f"{report.sound:,} sound"]
    for severity in Severity:
        if count := report.count(severity):
            plural = severity in (Severity.ERROR, Severity.WARNING)
            totals.append(counted(count, severity) if plural else f"{count:,} {severity}")
    yield f"{', '.join(totals)}. {scanned}"
