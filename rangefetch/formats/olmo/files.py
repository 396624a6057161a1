"""The files that OLMo reads as bare arrays: tokens, and label masks with one bool for each token."""

from dataclasses import dataclass

import numpy as np

from rangefetch.check.file import CheckedFile, Options
from rangefetch.corpus import Shard, locations
from rangefetch.errors import Error
from rangefetch.formats.tokens import check_values, find_layout
from rangefetch.parsers import npy


@dataclass(frozen=True, slots=True)
class OlmoTokens:
    """A mix gives none of these."""

    dtype: str | None = None
    sequence_length: int = 0
    vocab_size: int = 0
    embedding_size: int = 0


@dataclass(frozen=True, slots=True)
class OlmoMask:
    tokens: str
    """The location of its token file."""
    item_size: int
    sequence_length: int


def check_tokens(file: CheckedFile, olmo: OlmoTokens) -> None:
    dtype = np.dtype(olmo.dtype) if file.options.dtype is None and olmo.dtype else file.options.dtype
    if (layout := find_layout(file, dtype)) is None:
        return
    if layout.offset:
        found = f"{'a .npy' if file.head.startswith(npy.MAGIC) else 'an llm.c'} header of {layout.offset} bytes"
        advice = "OLMo would train on the header as tokens. Write the array with `tofile`, not `np.save`."
        file.error("unexpected-header", "byte 0", "bare tokens, since OLMo skips no header", found, advice)
    file.sample_count = layout.count // olmo.sequence_length if olmo.sequence_length else None
    if layout.count < olmo.sequence_length:
        expected = f"at least one instance of {olmo.sequence_length:,} tokens"
        file.warn("no-instance", "", expected, layout.count, "OLMo reads nothing from this file.")
    check_values(file, layout, olmo.vocab_size, olmo.embedding_size)


def check_mask(file: CheckedFile, mask: OlmoMask) -> None:
    file.format = "label mask"
    if file.head.startswith(npy.MAGIC):
        advice = "Every label would shift. Write the array with `tofile`, not with `np.save`."
        return file.error("unexpected-header", "byte 0", "bare bools", "a .npy header", advice)
    if (largest := max(file.head)) > 1:
        advice = "Check that label_mask_paths names masks, and that they were written as bool."
        file.error("wrong-dtype", f"byte {file.head.index(largest):,}", "0 or 1", largest, advice)
    try:
        tokens = file.context.store.size(mask.tokens) // mask.item_size
    except Error:
        return file.unchecked("its token file", "none to read", "Its size was not compared.")
    if file.size != tokens:
        # OLMo itself compares only the numbers of instances.
        same = file.size // mask.sequence_length == tokens // mask.sequence_length
        (file.warn if same else file.error)(
            "wrong-size",
            "",
            f"{tokens:,} bytes, one for each token of {locations.show(mask.tokens)}",
            file.size,
            "Check that paths and label_mask_paths are in the same order, and that neither is truncated.",
        )
    return None


def reads_little(shard: Shard, options: Options) -> bool:
    if isinstance(facts := shard.facts, OlmoTokens):
        return options.vocab_size is None and (options.structure_only or not facts.vocab_size)
    return isinstance(facts, OlmoMask)
