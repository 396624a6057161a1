"""Arrays of tokens, bare or with a `.npy` or llm.c header."""

import codecs
import re
from typing import Any

import numpy as np

from rangefetch import sniff
from rangefetch.check.file import CheckedFile, Damaged, Options
from rangefetch.check.findings import REPLACE, Severity
from rangefetch.check.format import Format
from rangefetch.check.vocabulary import Outliers, arrays
from rangefetch.corpus import Shard, locations
from rangefetch.corpus.first_page import named_as_data
from rangefetch.corpus.format import Claim
from rangefetch.errors import Invalid
from rangefetch.parsers import npy

_LARGEST_VOCABULARY = 1 << 20
"""Above any in use. Two narrow ids read as one wide one nearly always exceed it."""
_ENOUGH = 32
"""Values from which to judge a dtype."""
_ZERO_RUN = 1 << 15
"""Longer than any padding."""
_OTHER_FILES = (".json", ".txt", ".md", ".csv", ".yaml", ".yml")
_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def _claim(file: CheckedFile) -> Claim:
    if file.head.startswith(npy.MAGIC) or file.head[:8] in npy.LLMC_DTYPES:
        return Claim.CONTENT
    if file.name.endswith(".npy"):
        return Claim.NAME
    asked = file.options.dtype is not None or file.options.vocab_size is not None
    other = not file.name.endswith(".bin") and (
        file.name.endswith(_OTHER_FILES)
        or named_as_data(file.name)
        or sniff.compression(file.head)
        or _is_text(file.head, file.options.dtype)
    )
    return Claim.GUESS if asked and not other else Claim.NONE


def _is_text(head: bytes, dtype: np.dtype[Any] | None) -> bool:
    """Tokens of one byte may well be text. Wider ones soon hold a control character, or break UTF-8."""
    if (dtype is not None and dtype.itemsize == 1) or _CONTROL.search(head) or len(set(head)) <= 6:
        return False
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return True


def _check(file: CheckedFile) -> None:
    if layout := find_layout(file, file.options.dtype):
        check_values(file, layout)


def find_layout(file: CheckedFile, dtype: np.dtype[Any] | None) -> npy.Layout | None:
    """None if the file's values should not be read as tokens."""
    file.format = "tokens"
    try:
        header = npy.read_header(file.read, file.size)
    except npy.PickledArray:
        file.unchecked("an array of numbers", "pickled objects", "They are never loaded.")
        return None
    except Invalid as error:
        raise Damaged("bad-header", "byte 0", "a .npy header", f"that {error}") from None
    return _bare(file, dtype) if header is None else _with_header(file, header, dtype)


def check_values(file: CheckedFile, layout: npy.Layout, vocab_size: int = 0, embedding_size: int = 0) -> None:
    """The sizes are a config's, and --vocab-size overrides them."""
    file.token_count = layout.count if layout.dtype.kind in "iu" else None
    if file.options.vocab_size is not None:
        _scan(file, layout, file.options.vocab_size, file.options.vocab_size)
    elif vocab_size and not file.options.structure_only:
        _scan(file, layout, vocab_size, embedding_size)
    elif _starts_with_zeros(file, layout):
        _warn_of_zeros(file, f"token 0 (byte {layout.offset:,})")


def _starts_with_zeros(file: CheckedFile, layout: npy.Layout) -> bool:
    if layout.count < _ZERO_RUN or layout.dtype.kind not in "iu" or any(file.head[layout.offset :]):
        return False
    return not any(file.read(layout.offset, _ZERO_RUN * layout.dtype.itemsize))


def _with_header(file: CheckedFile, header: npy.Layout, dtype: np.dtype[Any] | None) -> npy.Layout:
    file.format = f"{'.npy' if file.head.startswith(npy.MAGIC) else 'llm.c'} of {header.dtype.name}"
    if dtype is not None and dtype.newbyteorder("<") != header.dtype.newbyteorder("<"):
        advice = "Correct the dtype that the loader is given, or convert the file."
        file.error("wrong-dtype", "its header", dtype.name, header.dtype.name, advice)
    if header.end != file.size:
        needed = f"{header.end:,}" if header.end < 2**64 else "over 2^64"
        code = "truncated" if header.end > file.size else "wrong-size"
        raise Damaged(code, "", f"{needed} bytes, for the shape and dtype in its header", file.size)
    return header


def _bare(file: CheckedFile, dtype: np.dtype[Any] | None) -> npy.Layout | None:
    if packing := sniff.compression(file.head):
        advice = "A loader would take its bytes for tokens. Unpack it, and write the array with `tofile`."
        raise Damaged("compressed", "byte 0", "bare tokens", f"{packing} data", advice)
    if _is_text(file.head, dtype):
        found = f"text that starts '{file.head[:60].decode(errors='ignore').strip()}'"
        advice = f"A message may have been saved in place of the data. {REPLACE}"
        raise Damaged("error-reply", "byte 0", "bare tokens", found, advice)
    vocab_size = file.options.vocab_size or 0
    if dtype is not None:
        file.format = f"{dtype.name} tokens"
        if likely := _likelier(file.head, dtype, vocab_size):
            file.error(
                "wrong-dtype",
                "its first tokens",
                f"{dtype.name} tokens",
                f"{likely[1]}, so the dtype is likely {likely[0]}",
                f"Read it as {likely[0]}: in an OLMo config, set data.memmap_dtype.",
            )
            return None
    elif max(file.head) == 1 and not vocab_size:
        file.format = "mask (guessed)"
        return None
    else:
        dtype = np.dtype("<u2")
        likely = _likelier(file.head, dtype, vocab_size)
        dtype = np.dtype(likely[0]) if likely else np.dtype("<u4") if vocab_size > 1 << 16 else dtype
        file.format = f"{dtype.name} tokens (dtype guessed)"
    if file.size % dtype.itemsize:
        expected = f"a size that is a multiple of {dtype.itemsize}, for {dtype.name} with no header"
        advice = f"It is truncated, or has another dtype. {REPLACE}"
        file.error("wrong-size", "", expected, f"{file.size:,} bytes", advice)
    return npy.Layout(dtype, (file.size // dtype.itemsize,), False, 0)


def _likelier(head: bytes, dtype: np.dtype[Any], vocab_size: int) -> tuple[str, str] | None:
    """The dtype that these bytes suggest if it is not `dtype`, and the evidence."""

    def values(width: int) -> Any:
        return np.frombuffer(head, f"{dtype.str[0].replace('|', '<')}u{width}", len(head) // width)

    def plausible(width: int) -> bool:
        return bool((values(width) < max(_LARGEST_VOCABULARY, vocab_size)).all())

    width = dtype.itemsize
    if len(values(width)) < _ENOUGH:
        return None
    for wider in (8, 4):
        if wider > width and plausible(wider):
            # Tiny ids fit any width, so only large low halves are evidence. If the high halves are not all 0,
            # the low ones must also exceed the special tokens of a byte-sized vocabulary.
            halves = values(wider // 2)
            if int(halves[::2].max()) > (255 if halves[1::2].any() else 16):
                return f"uint{8 * wider}", "that every second value is 0 or nearly so"
    strange = values(width) >= max(_LARGEST_VOCABULARY, vocab_size)
    if dtype.kind == "i":
        strange &= ~values(width) > 255  # Labels mark what the loss ignores with -100 or -1.
    if width > 2 and strange.mean() > 0.5:
        return "uint32" if width == 8 and plausible(4) else "uint16", f"ids up to {values(width).max()}"
    return None


def _scan(file: CheckedFile, layout: npy.Layout, vocab_size: int, embedding_size: int) -> None:
    if layout.dtype.kind not in "iu":
        return file.unchecked("integers", layout.dtype.name, "They were not compared with the vocabulary.")
    unknown, fatal = Outliers(vocab_size), Outliers(embedding_size)
    start, zeros = 0, None

    def place(at: int) -> str:
        return f"token {start + at:,} (byte {layout.offset + (start + at) * layout.dtype.itemsize:,})"

    for values in arrays(file.stream(layout.offset), layout.dtype):
        before = unknown.count
        unknown.feed(values, place)
        if unknown.count > before:
            fatal.feed(values, place)
        if zeros is None:
            runs = range(0, len(values) - _ZERO_RUN + 1, _ZERO_RUN)
            zeros = next((place(at) for at in runs if not (values[at] or values[at : at + _ZERO_RUN].any())), None)
        start += len(values)
    if fatal.count:
        fatal.seen = unknown.seen
        fatal.report(file)
    else:
        advice = f"They fit the embedding of {embedding_size}, but the config's tokenizer cannot have made them."
        unknown.report(file, Severity.WARNING, advice)
    if zeros is not None:
        _warn_of_zeros(file, zeros)
    return None


def _warn_of_zeros(file: CheckedFile, place: str) -> None:
    advice = "An interrupted write leaves such a hole, and a run would train on it. Look at that place."
    file.warn("zeros", place, "tokens", f"{_ZERO_RUN:,} zeros or more in a row", advice)


def _reads_little(shard: Shard, options: Options) -> bool:
    named = locations.base_name(shard.location).lower().endswith((".npy", ".bin", ".idx"))
    return shard.facts is None and named and options.vocab_size is None


CHECKS = "size and dtype"
FORMAT = Format(claim=_claim, check=_check, checks=CHECKS, reads_little=_reads_little)
