"""A Megatron blend list: `WEIGHT PREFIX [LABEL]` on each line, or several pairs on one, or only prefixes.

Each prefix stands for a `.bin` and an `.idx`.
"""

import os
import re

from rangefetch.check.format import Format
from rangefetch.corpus import locations
from rangefetch.corpus.first_page import FirstPage, named_as_data
from rangefetch.corpus.format import Claim, Document
from rangefetch.corpus.lists import Entries
from rangefetch.corpus.text import at_line, lines
from rangefetch.errors import Invalid
from rangefetch.urls import redact

_WEIGHT = re.compile(r"([0-9]+(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]+)?")
_USUAL_ENDINGS = ("_document", "_sentence")
_NO_ENDING = re.compile(r"\S*/[^./?]+")
_HEADER = re.compile(r"weights?\s+(prefix|path)(\s+\w+)?", re.IGNORECASE)


def _words(line: str) -> list[str]:
    return [word for word in (word.strip("\"'") for word in re.split(r"[\s,;]+", line)) if word not in ("", "\\")]


def _prefixes(line: str) -> list[str]:
    """Empty if the line has none of the forms."""
    words = _words(line)
    if all(word.endswith(_USUAL_ENDINGS) for word in words):
        return words
    pairs = words[:2] if len(words) == 3 and not _WEIGHT.fullmatch(words[2]) else words
    if len(pairs) % 2 or not all(map(_WEIGHT.fullmatch, pairs[::2])):
        return []
    return [] if any(named_as_data(word) or _WEIGHT.fullmatch(word) for word in pairs[1::2]) else pairs[1::2]


def _is_plainly_a_blend(line: str) -> bool:
    """A numbered list, and a table of sizes and URLs, have the same form."""
    words = _words(line)[:2]
    if not (prefixes := _prefixes(" ".join(words))):
        return False
    is_fraction = re.search(r"\.[0-9]", words[0]) is not None
    is_bare = words[0].isdigit() and _NO_ENDING.fullmatch(prefixes[0]) and not re.search("[\t,;]", line)
    return prefixes[0].endswith(_USUAL_ENDINGS) or (is_fraction and "/" in prefixes[0]) or bool(is_bare)


def _recognise(page: FirstPage) -> Claim:
    rows = [line for line in page.lines if not _HEADER.fullmatch(line)]
    listed = page.plain and not named_as_data(page.name) and rows
    return Claim.CERTAIN if listed and 2 * sum(map(_is_plainly_a_blend, rows)) >= len(rows) else Claim.NONE


def _read(document: Document) -> None:
    entries = Entries(document, has_urls=False)
    for number, line in lines(document.text):
        with at_line(number):
            if not (prefixes := _prefixes(line)) and not _HEADER.fullmatch(" ".join(_words(line))):
                raise Invalid(f"'{redact(line[:200])}' is not a weight and a prefix. Start the line with # to skip it.")
            for prefix in prefixes:
                beside = os.path.join(locations.folder_of(document.location), prefix)
                is_folder = prefix == line and (os.path.isdir(beside) or os.path.isdir(prefix))
                for ending in ("",) if is_folder else (".bin", ".idx"):
                    entries.add(prefix + ending)


FORMAT = Format(recognise=_recognise, read=_read)
