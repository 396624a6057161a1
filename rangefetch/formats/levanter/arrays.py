"""Checking each field's offsets and data."""

from collections.abc import Iterable, Mapping

import numpy as np

from rangefetch.check.file import CheckedFile, Damaged
from rangefetch.check.vocabulary import TOKEN_NAMES, Outliers, token_columns
from rangefetch.formats.levanter.zarr import REBUILD, OtherLayout, ZarrArray

_INTERVAL = "do not specify a valid closed index interval"
_GAPS = 4
"""Stop after this many absent files: the length itself may be corrupt, and huge."""


def check_fields(file: CheckedFile, prefix: str, rows: int, counts: Mapping[str, int], others: Iterable[str]) -> None:
    """`others` names the fields if `counts` is empty."""
    fields = list(counts or others) or (["input_ids"] if rows else [])
    tokens = token_columns(fields, range(len(fields)))
    if file.options.vocab_size is not None and fields and not tokens:
        file.unchecked(f"a field called {' or '.join(TOKEN_NAMES)}", ", ".join(fields), "No token was scanned.")
    for at, field in enumerate(fields):
        path = f"{prefix}{field}/" if field else prefix
        try:
            length = _offsets(file, ZarrArray(file, path + "offsets"), rows)
            if counts.get(field, length) != length:
                expected = f"{counts[field]:,} values, as field_counts says"
                raise Damaged("wrong-count", f"{path}offsets[{rows}]", expected, length, REBUILD)
            _data(file, ZarrArray(file, path + "data"), length, at in tokens)
        except Damaged as damage:
            file.error(*damage.args)
        except OtherLayout as error:
            file.unchecked("an array as Levanter writes it", str(error), "It was not read.")


def _offsets(file: CheckedFile, array: ZarrArray, rows: int) -> int:
    """Where the last row ends."""
    if array.layout.dtype != "int64":
        raise Damaged("bad-header", f"{array.path}/zarr.json", "int64", array.layout.dtype, REBUILD)
    last = 0
    for block in array.blocks(rows + 1) if rows else ():
        if block.span is None:
            effect = f"Levanter reads zeros in its place, and fails with '{_INTERVAL}'."
            expected = f"the offsets from {block.start:,} on"
            raise Damaged("missing-chunk", block.name, expected, "none", f"{effect} {REBUILD}")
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


def _data(file: CheckedFile, array: ZarrArray, length: int, is_tokens: bool) -> None:
    vocab_size = file.options.vocab_size if is_tokens else None
    if vocab_size is not None and "int" not in array.layout.dtype:
        file.unchecked("integers", f"{array.layout.dtype} in {array.path}", "No token was scanned.")
        vocab_size = None
    outliers = None if vocab_size is None else Outliers(vocab_size)
    gaps: set[str] = set()
    try:
        for block in array.blocks(length):
            if block.span is None and block.name not in gaps:
                # A block of nothing but zeros is never written. That happens to masks, but not to tokens.
                (file.error if is_tokens else file.warn)(
                    "missing-chunk",
                    block.name,
                    f"the values from {block.start:,} on",
                    "none",
                    f"Levanter silently reads zeros in their place. Unless they really are zeros: {REBUILD}",
                )
                gaps.add(block.name)
                if len(gaps) == _GAPS:
                    return file.unchecked("values", f"{_GAPS} gaps in {array.path}", "The rest was not read.")
            elif block.span is not None and outliers is not None:
                outliers.feed(array.read(block), lambda at: f"{array.path}[{block.start + at}]")  # noqa: B023
    finally:
        if outliers is not None:
            outliers.report(file)
    return None
