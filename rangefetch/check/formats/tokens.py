"""Arrays of tokens, bare or with a `.npy` header."""

import codecs
import re
from typing import Any

import numpy as np

from rangefetch.check.findings import REPLACE, Severity
from rangefetch.check.formats import Claim
from rangefetch.check.subject import Damaged, Subject
from rangefetch.check.vocabulary import Outliers, arrays
from rangefetch.corpus.kinds import named_as_data
from rangefetch.corpus.shards import OlmoTokens
from rangefetch.errors import Invalid
from rangefetch.parsers import npy

_LARGEST_VOCABULARY = 1 << 20
"""Above any in use. Two narrow ids read as one wide one nearly always exceed it."""
_ENOUGH = 32
"""Values from which to judge a dtype."""
_ZERO_RUN = 1 << 15
"""Longer than any padding."""
_OTHER_FILES = (".json", ".txt", ".md", ".csv", ".yaml", ".yml")
_PACKED = {
    "gzip": re.compile(rb"\x1f\x8b\x08[\x00-\x1f]"),
    "zstd": re.compile(rb"\x28\xb5\x2f\xfd"),
    "bzip2": re.compile(rb"BZh[1-9]1AY"),
    "xz": re.compile(rb"\xfd7zXZ\x00"),
    "lz4": re.compile(rb"\x04\x22\x4d\x18"),
    "zip": re.compile(rb"PK\x03\x04"),
}
"""Four bytes or more, since any two are also a token."""
_CONTROL = re.compile(rb"[\x00-\x08\x0b\x0c\x0e-\x1f]")


def claim(subject: Subject) -> Claim:
    if isinstance(subject.shard.facts, OlmoTokens):
        return Claim.INDEX
    if subject.head.startswith(npy.MAGIC):
        return Claim.CONTENT
    if subject.name.endswith(".npy"):
        return Claim.NAME
    said = subject.options.dtype is not None or subject.options.vocab_size is not None
    other = not subject.name.endswith(".bin") and (
        subject.name.endswith(_OTHER_FILES)
        or named_as_data(subject.name)
        or _packing(subject.head)
        or _is_text(subject.head, subject.options.dtype)
    )
    return Claim.GUESS if said and not other else Claim.NONE


def _packing(head: bytes) -> str | None:
    return next((name for name, magic in _PACKED.items() if magic.match(head)), None)


def _is_text(head: bytes, dtype: np.dtype[Any] | None) -> bool:
    """Tokens of one byte may well be text. Wider ones soon hold a control character, or break UTF-8."""
    if (dtype is not None and dtype.itemsize == 1) or _CONTROL.search(head) or len(set(head)) <= 6:
        return False
    try:
        codecs.getincrementaldecoder("utf-8")().decode(head)
    except UnicodeDecodeError:
        return False
    return True


def check(subject: Subject) -> None:
    subject.format = "tokens"
    olmo = subject.shard.facts if isinstance(subject.shard.facts, OlmoTokens) else None
    dtype = subject.options.dtype
    if dtype is None and olmo is not None and olmo.dtype:
        dtype = np.dtype(olmo.dtype)
    try:
        header = npy.read_header(subject.read, subject.size)
    except Invalid as error:
        if "pickled" not in str(error):
            raise Damaged("bad-header", "byte 0", "a .npy header", f"that {error}") from None
        return subject.unchecked("an array of numbers", "pickled objects", "They are never loaded.")
    if header is None:
        layout = _bare(subject, dtype)
    else:
        layout = _with_header(subject, header, dtype)
        if olmo is not None:
            subject.error(
                "unexpected-header",
                "byte 0",
                "bare tokens, since OLMo skips no header",
                f"a .npy header of {header.offset} bytes",
                "OLMo would train on the header as tokens. Write the array with `tofile`, not `np.save`.",
            )
    if layout is None:
        return None
    if olmo is not None and olmo.sequence_length and layout.count < olmo.sequence_length:
        expected = f"at least one instance of {olmo.sequence_length:,} tokens"
        subject.warn("no-instance", "", expected, layout.count, "OLMo reads nothing from this file.")
    if subject.options.vocab_size is not None:
        _scan(subject, layout, subject.options.vocab_size, subject.options.vocab_size)
    elif olmo is not None and olmo.vocab_size and olmo.embedding_size and not subject.options.structure_only:
        _scan(subject, layout, olmo.vocab_size, olmo.embedding_size)
    elif _starts_with_zeros(subject, layout):
        _warn_of_zeros(subject, f"token 0 (byte {layout.offset:,})")
    return None


def _starts_with_zeros(subject: Subject, layout: npy.Layout) -> bool:
    if layout.count < _ZERO_RUN or layout.dtype.kind not in "iu" or any(subject.head[layout.offset :]):
        return False
    return not any(subject.read(layout.offset, _ZERO_RUN * layout.dtype.itemsize))


def _with_header(subject: Subject, header: npy.Layout, dtype: np.dtype[Any] | None) -> npy.Layout:
    subject.format = f".npy of {header.dtype.name}"
    if dtype is not None and dtype.newbyteorder("<") != header.dtype.newbyteorder("<"):
        advice = "Correct the dtype that the loader is given, or convert the file."
        subject.error("wrong-dtype", "its header", dtype.name, header.dtype.name, advice)
    if header.end != subject.size:
        needed = f"{header.end:,}" if header.end < 2**64 else "over 2^64"
        code = "truncated" if header.end > subject.size else "wrong-size"
        raise Damaged(code, "", f"{needed} bytes, for the shape and dtype in its header", subject.size)
    return header


def _bare(subject: Subject, dtype: np.dtype[Any] | None) -> npy.Layout | None:
    if packing := _packing(subject.head):
        advice = "A loader would take its bytes for tokens. Unpack it, and write the array with `tofile`."
        raise Damaged("compressed", "byte 0", "bare tokens", f"{packing} data", advice)
    if _is_text(subject.head, dtype):
        found = f"text that starts '{subject.head[:60].decode(errors='ignore').strip()}'"
        advice = f"A message may have been saved in place of the data. {REPLACE}"
        raise Damaged("error-reply", "byte 0", "bare tokens", found, advice)
    vocab_size = subject.options.vocab_size or 0
    if dtype is not None:
        subject.format = f"{dtype.name} tokens"
        if likely := _likelier(subject.head, dtype, vocab_size):
            subject.error(
                "wrong-dtype",
                "its first tokens",
                f"{dtype.name} tokens",
                f"{likely[1]}, so the dtype is likely {likely[0]}",
                f"Read it as {likely[0]}: in an OLMo config, set data.memmap_dtype.",
            )
            return None
    elif max(subject.head) == 1 and not vocab_size:
        subject.format = "mask (guessed)"
        return None
    else:
        dtype = np.dtype("<u2")
        likely = _likelier(subject.head, dtype, vocab_size)
        dtype = np.dtype(likely[0]) if likely else np.dtype("<u4") if vocab_size > 1 << 16 else dtype
        subject.format = f"{dtype.name} tokens (dtype guessed)"
    if subject.size % dtype.itemsize:
        expected = f"a size that is a multiple of {dtype.itemsize}, for {dtype.name} with no header"
        advice = f"It is truncated, or has another dtype. {REPLACE}"
        subject.error("wrong-size", "", expected, f"{subject.size:,} bytes", advice)
    return npy.Layout(dtype, (subject.size // dtype.itemsize,), False, 0)


def _likelier(head: bytes, dtype: np.dtype[Any], vocab_size: int) -> tuple[str, str] | None:
    """The dtype that these bytes suggest if it is not `dtype`, and the sign of it."""

    def values(width: int) -> Any:
        return np.frombuffer(head, f"{dtype.str[0].replace('|', '<')}u{width}", len(head) // width)

    def plausible(width: int) -> bool:
        return bool((values(width) < max(_LARGEST_VOCABULARY, vocab_size)).all())

    width = dtype.itemsize
    if len(values(width)) < _ENOUGH:
        return None
    for wider in (8, 4):
        if wider > width and plausible(wider):
            # Ids that are all tiny fit any width. It takes large ones between the small ones to say anything,
            # and larger than a special token of a tiny vocabulary if the small ones are not just zeros.
            halves = values(wider // 2)
            if int(halves[::2].max()) > (255 if halves[1::2].any() else 16):
                return f"uint{8 * wider}", "that every second value is 0 or nearly so"
    strange = values(width) >= max(_LARGEST_VOCABULARY, vocab_size)
    if dtype.kind == "i":
        strange &= ~values(width) > 255  # Labels mark what the loss ignores with -100 or -1.
    if width > 2 and strange.mean() > 0.5:
        return "uint32" if width == 8 and plausible(4) else "uint16", f"ids up to {values(width).max()}"
    return None


def _scan(subject: Subject, layout: npy.Layout, vocab_size: int, embedding_size: int) -> None:
    if layout.dtype.kind not in "iu":
        return subject.unchecked("integers", layout.dtype.name, "They were not compared with the vocabulary.")
    unknown, fatal = Outliers(vocab_size), Outliers(embedding_size)
    start, zeros = 0, None

    def place(at: int) -> str:
        return f"token {start + at:,} (byte {layout.offset + (start + at) * layout.dtype.itemsize:,})"

    for values in arrays(subject.stream(layout.offset), layout.dtype):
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
        fatal.report(subject)
    else:
        advice = f"They fit the embedding of {embedding_size}, but the config's tokenizer cannot have made them."
        unknown.report(subject, Severity.WARNING, advice)
    if zeros is not None:
        _warn_of_zeros(subject, zeros)
    return None


def _warn_of_zeros(subject: Subject, place: str) -> None:
    advice = "An interrupted write leaves such a hole, and a run would train on it. Look at that place."
    subject.warn("zeros", place, "tokens", f"{_ZERO_RUN:,} zeros or more in a row", advice)
