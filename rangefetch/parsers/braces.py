"""`::` lists of brace patterns, as WebDataset writes shard lists."""

import re

from braceexpand import braceexpand

from rangefetch.errors import Invalid
from rangefetch.urls import MAX_URL, redact

MAX_NAMES = 1_000_000

_MAX_DEPTH = 16
_MAX_CHARACTERS = 256 << 20
_SEPARATOR = re.compile(r"(\[[0-9A-Fa-f:.]{2,45}\])|::")  # Not the `::` of an IPv6 address.
_NUMBERS = re.compile(r"(-?\d+)\.\.(-?\d+)(?:\.\.-?(\d+))?")
_LETTERS = re.compile(r"([A-Za-z])\.\.([A-Za-z])(?:\.\.-?(\d+))?")


def expand(text: str, room: int = MAX_NAMES) -> list[str]:
    """The names in a `::` list of brace patterns. More than `room` are refused before any is made."""
    if "::" not in text and "{" not in text and "}" not in text:
        return [text]
    parts = _SEPARATOR.sub(lambda match: match[1] or "\n", text).split("\n")
    patterns = [part.strip() for part in parts if part.strip()]
    counts = [_count(pattern) for pattern in patterns]
    if sum(counts) > room:
        raise Invalid(
            f"'{redact(text)}' takes the corpus past the limit of {MAX_NAMES:,} files. "
            "Check its ranges, or work on it in parts."
        )
    if sum(count * len(pattern) for count, pattern in zip(counts, patterns, strict=True)) > _MAX_CHARACTERS:
        raise Invalid(f"'{redact(text)}' expands to more than {_MAX_CHARACTERS:,} characters")
    return [name for pattern in patterns for name in braceexpand(pattern, escape=False)]


def _count(pattern: str) -> int:
    if len(pattern) > MAX_URL:
        raise Invalid(f"a pattern of {len(pattern):,} characters is over the limit of {MAX_URL:,}")
    # For each open brace: where it is, the names of its finished alternatives, and those of the current one.
    opened = [[0, 0, 1]]
    for mark in re.finditer(r"[{},]", pattern):
        if mark[0] == "{":
            opened.append([mark.end(), 0, 1])
            if len(opened) > _MAX_DEPTH:
                raise Invalid(f"'{redact(pattern)}' nests braces more than {_MAX_DEPTH} deep")
        elif len(opened) == 1:
            if mark[0] == "}":
                raise Invalid(f"'{redact(pattern)}' has a '}}' that closes nothing")
        elif mark[0] == ",":
            opened[-1][1:] = opened[-1][1] + opened[-1][2], 1
        else:
            start, finished, current = opened.pop()
            opened[-1][2] *= _range_length(pattern[start : mark.start()]) or finished + current
    if len(opened) > 1:
        raise Invalid(f"'{redact(pattern)}' has a '{{' that is never closed")
    return opened[0][2]


def _range_length(body: str) -> int | None:
    match = _NUMBERS.fullmatch(body) or _LETTERS.fullmatch(body)
    if match is None:
        if re.fullmatch(r"\s*\d+\s*(\.+|-|…)\s*\d+\s*", body):
            raise Invalid(f"'{{{redact(body)}}}' is not a range. Write it like {{000..127}}.")
        return None
    if len(body) > 100:
        return MAX_NAMES + 1
    first, last = (ord(end) if end.isalpha() else int(end) for end in match.group(1, 2))
    return abs(last - first) // (int(match[3] or 1) or 1) + 1
