"""Numbers and tables, as the commands write them."""

import time
from collections.abc import Iterator, Mapping, Sequence

import click

from rangefetch.units import format_duration


def counted(count: int, noun: str) -> str:
    """`1 file`, `1,200 files`."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def by_count(counts: Mapping[str, int]) -> str:
    """`12 timeout, 3 truncated`."""
    return ", ".join(f"{counts[name]:,} {name}" for name in sorted(counts, key=lambda name: -counts[name]))


def hit_ratio(counts: Mapping[str, int]) -> str:
    return f"{counts['hits'] * 1000 // counts['served'] / 10:g}% hits" if counts["served"] else "no reads"


def ago(timestamp: float) -> str:
    return f"{format_duration(max(round(time.time() - timestamp), 0))} ago"


def table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)


def warn_unconfirmed(files: str) -> None:
    click.echo(f"warning: the origin did not answer, so the cached version was used: {files}.", err=True)
