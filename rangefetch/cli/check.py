"""`rangefetch check`."""

import collections
import json
from collections.abc import Iterator
from typing import Any

import click
import numpy as np

from rangefetch.check import Finding, Options, Report, Severity, check_corpus
from rangefetch.check.run import files_to_check
from rangefetch.cli.corpus import CORPUS_HELP, corpus_arguments, open_store, read_showing_progress, scan_options
from rangefetch.cli.options import socket_option
from rangefetch.cli.phrases import counted
from rangefetch.cli.progress import Progress
from rangefetch.errors import printable
from rangefetch.formats.table import FORMATS
from rangefetch.units import format_size

_SHOWN = 20
"""Findings of one kind in the summary. One mistake in a config can be a finding on each of 10,000 shards."""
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
@click.option("--structure-only", is_flag=True, help="Skip an index's digests and an OLMo config's token scan.")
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
    as_json: bool,
    socket: str | None,
    **settings: Any,
) -> None:
    """Find bad shards before a run does.

    Exits with 1 if any finding is an error. Local files need no daemon.
    """
    options = Options(**settings)
    if options.structure_only and (options.vocab_size or options.max_length):
        raise click.UsageError("--structure-only rules out the scan that --vocab-size and --max-length ask for.")
    bad_indexes: list[Finding] = []
    with open_store(socket) as store:
        found = read_showing_progress(
            corpus,
            store,
            mix_base=mix_base,
            tokenizer=tokenizer,
            on_bad_index=lambda location, error: bad_indexes.append(Finding.bad_index(location, error)),
        )
        with Progress("Checking", files=len(files_to_check(found))) as progress:
            report = check_corpus(found, store, FORMATS, options, progress, bad_indexes)
    click.echo(json.dumps(report.as_json(), indent=2) if as_json else "\n".join(summary(report)))
    if not report.ok:
        raise SystemExit(1)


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
    totals = [f"{report.sound:,} sound"]
    for severity in Severity:
        if count := report.count(severity):
            plural = severity in (Severity.ERROR, Severity.WARNING)
            totals.append(counted(count, severity) if plural else f"{count:,} {severity}")
    yield f"{', '.join(totals)}. {scanned}"
