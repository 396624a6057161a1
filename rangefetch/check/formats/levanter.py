"""A Levanter cache, checked as a whole from its ledger."""

import importlib.util
import os
from collections.abc import Mapping

import numpy as np

from rangefetch.check.formats import Claim
from rangefetch.check.subject import Damaged, Subject
from rangefetch.check.vocabulary import TOKEN_NAMES, Outliers, token_columns
from rangefetch.check.zarr import REBUILD, Array, Unreadable
from rangefetch.corpus import locations
from rangefetch.corpus.shards import LevanterPart
from rangefetch.formats.levanter import LEDGER, Ledger

_METADATA = ("/offsets/zarr.json", "/data/zarr.json")
_INTERVAL = "do not specify a valid closed index interval"
_GAPS = 4
"""After this many absent files the length itself is in doubt, and it could be anything."""


def claim(subject: Subject) -> Claim:
    if isinstance(subject.shard.facts, Ledger | LevanterPart):
        return Claim.INDEX
    return Claim.CONTENT if subject.shard.location.endswith(_METADATA[0]) else Claim.NONE


def check(subject: Subject) -> None:
    subject.format = "Levanter"
    ledger = subject.shard.facts
    if ledger is None:
        advice = f"Check the folder that holds the ledger. If none does, the build never finished. {REBUILD}"
        return subject.error("unfinished", "", f"a {LEDGER} that describes this array", "none", advice)
    if not isinstance(ledger, Ledger):
        return None
    if not ledger.finished:
        advice = "The build is still running, or it died. Let it finish, or build the cache again."
        subject.error("unfinished", "is_finished", "true", "false", advice)
    elif unfinished := sorted(set(ledger.shard_rows) - set(ledger.finished_shards)):
        found = f"{len(unfinished):,} missing, such as '{unfinished[0]}'"
        subject.warn("unfinished", "finished_shards", "every shard of shard_rows", found, REBUILD)
    if (rows := sum(ledger.shard_rows.values())) != ledger.rows:
        subject.error("wrong-count", "shard_rows", f"a sum of {ledger.rows:,}, as total_num_rows says", rows, REBUILD)
    if importlib.util.find_spec("tensorstore") is None:
        advice = "Only the ledger was checked. For its arrays: pip install tensorstore."
        return subject.unchecked("tensorstore, to read its arrays", "that it is not installed", advice)
    if not ledger.sharded:
        return _store(subject, "", ledger.rows, ledger.field_counts, _listed_fields(subject))
    for part in ledger.finished_shards:
        if part_rows := ledger.shard_rows.get(part, 0):
            _store(
                subject,
                part + "/",
                part_rows,
                ledger.shard_field_counts.get(part, {}),
                list(ledger.field_counts),
            )
    return None


def _listed_fields(subject: Subject) -> list[str]:
    """Older ledgers do not name their fields. A folder with a ledger of its own is a builder's leftover."""
    depth = len(locations.steps(subject.shard.location)) - 1
    parts = subject.context.listed_by.get(subject.shard.location, ())
    names = ["/" + "/".join(locations.steps(part.location)[depth:]) for part in parts]
    others = ("/___temp/", *(name.removesuffix(LEDGER) for name in names if name.endswith("/" + LEDGER)))
    found = (name for name in names if name.endswith(_METADATA) and not name.startswith(others))
    return sorted({os.path.dirname(os.path.dirname(name)).strip("/") for name in found})


def _store(subject: Subject, prefix: str, rows: int, counts: Mapping[str, int], others: list[str]) -> None:
    fields = list(counts) or others or (["input_ids"] if rows else [])
    tokens = token_columns(fields, range(len(fields)))
    if subject.options.vocab_size is not None and fields and not tokens:
        subject.unchecked(f"a field called {' or '.join(TOKEN_NAMES)}", ", ".join(fields), "No token was scanned.")
    for at, field in enumerate(fields):
        path = f"{prefix}{field}/" if field else prefix
        try:
            length = _offsets(subject, Array(subject, path + "offsets"), rows)
            if counts.get(field, length) != length:
                expected = f"{counts[field]:,} values, as field_counts says"
                raise Damaged("wrong-count", f"{path}offsets[{rows}]", expected, length, REBUILD)
            _data(subject, Array(subject, path + "data"), length, at in tokens)
        except Damaged as damage:
            subject.error(*damage.args)
        except Unreadable as error:
            subject.unchecked("an array as Levanter writes it", str(error), "It was not read.")


def _offsets(subject: Subject, array: Array, rows: int) -> int:
    """Where the last row ends."""
    if array.layout.dtype != "int64":
        raise Damaged("bad-header", f"{array.path}/zarr.json", "int64", array.layout.dtype, REBUILD)
    last = 0
    for block in array.blocks(rows + 1) if rows else ():
        if block.span is None:
            effect = f"Levanter reads zeros in its place, and fails with '{_INTERVAL}'."
            raise Damaged(
                "missing-chunk",
                block.file,
                f"the offsets from {block.start:,} on",
                "none",
                f"{effect} {REBUILD}",
            )
        values, first = array.read(block), block.start
        if first == 0:
            if values[0] != rows:
                expected = f"{rows:,} rows, as the ledger says"
                raise Damaged("wrong-count", f"{array.path}[0]", expected, int(values[0]), REBUILD)
            values, first = values[1:], 1
        ends = np.concatenate(([last], values))
        falls = ends[1:] < ends[:-1]
        if falls.any():
            at = int(falls.argmax())
            raise Damaged(
                "bad-offsets",
                f"{array.path}[{first + at}], the end of row {first + at - 1:,}",
                f"an offset of at least {ends[at]}",
                f"that it falls to {ends[at + 1]}",
                f"Levanter fails here with '({ends[at]}, {int(ends[at + 1]) - 1}) {_INTERVAL}', "
                f"and silently misreads the rows after it. {REBUILD}",
            )
        last = int(ends[-1])
    return last


def _data(subject: Subject, array: Array, length: int, is_tokens: bool) -> None:
    vocab_size = subject.options.vocab_size if is_tokens else None
    if vocab_size is not None and "int" not in array.layout.dtype:
        subject.unchecked("integers", f"{array.layout.dtype} in {array.path}", "No token was scanned.")
        vocab_size = None
    outliers = None if vocab_size is None else Outliers(vocab_size)
    gaps: set[str] = set()
    try:
        for block in array.blocks(length):
            if block.span is None and block.file not in gaps:
                # A block of nothing but zeros is never written. That happens to masks, but not to tokens.
                (subject.error if is_tokens else subject.warn)(
                    "missing-chunk",
                    block.file,
                    f"the values from {block.start:,} on",
                    "none",
                    f"Levanter silently reads zeros in their place. Unless they really are zeros: {REBUILD}",
                )
                gaps.add(block.file)
                if len(gaps) == _GAPS:
                    return subject.unchecked("values", f"{_GAPS} gaps in {array.path}", "The rest was not read.")
            elif block.span is not None and outliers is not None:
                outliers.feed(array.read(block), lambda at: f"{array.path}[{block.start + at}]")  # noqa: B023
    finally:
        if outliers is not None:
            outliers.report(subject)
    return None
