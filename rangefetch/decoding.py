"""From the bytes of a list, a lock or a config to its text and its lines."""

import json
import re
from collections.abc import Iterator

_LINE = re.compile(r"[^\r\n]*(?:\r{0,4}\n|\r)|[^\r\n]+")


def decode_text(data: bytes, errors: str = "strict") -> str:
    """UTF-8, UTF-16 or UTF-32, by JSON's rule. A byte-order mark is dropped."""
    return data.decode(json.detect_encoding(data), errors)


def lines_of(text: str) -> Iterator[str]:
    """With their endings, and one at a time, so that a list's lines never take more memory than the list."""
    return (line[0] for line in _LINE.finditer(text))


def most_lines(text: str) -> int:
    return max(text.count("\n"), text.count("\r")) + 1
