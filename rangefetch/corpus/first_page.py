"""The start of a file, from which formats tell their lists, indexes and configs from data."""

import re

from rangefetch.corpus.text import lines
from rangefetch.decoding import decode_text

_DATA_NAME = re.compile(
    r"\.(np[yz]|tar|t?gz|bz2|xz|zstd?|br|snappy|zip|bin|idx|mds|parquet|arrow|jsonl|pt|h5|safetensors|tfrecords?)$",
    re.I,
)
_LIST_NAME = re.compile(r"(\.(txt|lst|list|[ct]sv|jsonl?|ya?ml|lock|md5|sha[0-9]+)|sums?)(\.gz)?$", re.I)
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1b-\x1f]")
_JSON = re.compile(r"\{\s*([\"'}]|//|/\*|$)|\[\s*(\"|\]\s*$)")
_JSON_LINES = re.compile(r".*\}[^\S\n]*\n\s*\{")


def named_as_data(name: str) -> bool:
    return _DATA_NAME.search(name) is not None


def named_as_a_list(name: str) -> bool:
    return _LIST_NAME.search(name) is not None


class FirstPage:
    """Judge by the contents before the name: a damaged shard can hold anything, such as an error message."""

    def __init__(self, data: bytes, size: int, name: str) -> None:
        self.name, self.size, self.whole = name, size, size <= len(data)
        self.text = decode_text(data, "replace")
        self.lines = [line for _, line in lines(self.text)]
        if not self.whole and len(self.lines) > 1:
            self.lines.pop()  # The page may end inside the last line.
        tokens = 0 in data[:2]  # Small ids of 2 or 4 bytes decode as text, but have no byte-order mark.
        self.binary = tokens or _CONTROL.search(self.text) is not None
        if self.binary:  # A list may have a stray control character further down, so a clean first line counts.
            clean = self.lines and not (tokens or named_as_data(name) or _CONTROL.search(self.lines[0]))
            self.lines = self.lines[:1] if clean else []
        braces = not self.binary and _JSON.match(self.text.lstrip()) is not None
        self.json = braces and not _JSON_LINES.match(self.text.lstrip())
        self.plain = not (self.binary or braces)
