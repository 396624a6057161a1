"""The plain list: one URL, path or pattern on each line."""

import os
import re

from rangefetch.corpus import locations
from rangefetch.corpus.first_page import FirstPage, named_as_data
from rangefetch.corpus.format import Claim, Document, DocumentFormat
from rangefetch.corpus.locations import ANY_SCHEME, is_url
from rangefetch.corpus.text import at_line, lines
from rangefetch.errors import Invalid
from rangefetch.parsers import braces
from rangefetch.urls import MAX_URL, redact

_NAMES = (".txt", ".lst", ".list", ".csv", ".yaml", ".yml")
_HEADINGS = ("url", "urls", "uri", "path", "paths", "shard", "shards", "file", "files", "filename")
_PATH = re.compile(r"""[^\s"<>|=;]*(/[^\s"<>|;]*|\.[A-Za-z]\w*)|[^"<>|;:]*\.(npy|tar|bin)""")
_PREFIXED_URL = re.compile(rf"""([-*\u2022]|\d+[.):]?|(wget|curl)( +-\S+)*)\s+["']?{ANY_SCHEME}://\S+""")
_SECOND_COLUMN = re.compile(rf"\t|[\s,;][\s\"']*{ANY_SCHEME}://|^[^?]*\.(npy|tar|bin|gz)[\s,;]+[^\s./]*$")
_SECOND_URL = re.compile(rf"""\s["']?{ANY_SCHEME}://""")
"""A query may hold a URL, but not after a space."""


def _recognise(page: FirstPage) -> Claim:
    entries = page.lines
    if not page.plain:
        listed = page.binary and any(map(is_url, entries))
    elif named_as_data(page.name):
        listed = bool(entries) and all(is_url(line) and " " not in line for line in entries)
    elif not entries:
        listed = bool(page.text) or page.name.lower().endswith(_NAMES)
    elif 2 * sum(_PREFIXED_URL.fullmatch(line) is not None for line in entries) >= len(entries):
        return Claim.CONTENT  # Its first line will be refused, which is better than copying it as a shard.
    else:
        paths = sum(is_url(line) or (len(line) < 1024 and _PATH.fullmatch(line) is not None) for line in entries)
        listed = 2 * paths >= len(entries) or any(map(is_url, entries if len(entries) < 10 else entries[:1]))
    return Claim.GUESS if listed else Claim.NONE


def _read(document: Document) -> None:
    entries = list(lines(document.text))
    if entries and entries[0][1].lower() in _HEADINGS:
        del entries[0]
    has_urls = any(is_url(line) for _, line in entries)
    room = braces.MAX_NAMES
    for number, line in entries:
        with at_line(number):
            names = braces.expand(line, room)
            room -= len(names)
            for name in names:
                document.add_entry(_entry(name, document.location, has_urls))


def _entry(name: str, source: str, has_urls: bool) -> str:
    if len(name) > MAX_URL:
        raise Invalid(f"it has {len(name):,} characters, over the limit of {MAX_URL:,}")
    if _SECOND_COLUMN.search(name.partition("?")[0]) or _SECOND_URL.search(name):
        raise Invalid(f"'{redact(name)}' holds more than a URL or a path. Put just one on each line.")
    if is_url(name):
        return locations.locate(name, source)
    folder = locations.folder_of(source)
    if locations.is_remote(source):
        if has_urls or name.startswith("/") or ":" in name or ".." in name.split("/"):
            raise Invalid(f"'{redact(name)}' is not a URL. Expected one like https://host/path or s3://bucket/key.")
        return locations.inside(folder, name)
    path = locations.locate(name)
    beside = os.path.join(folder, path)
    for candidate in (beside, path):
        if os.path.lexists(candidate.partition("*")[0].rpartition("/")[0] or "." if "*" in path else candidate):
            return candidate
    if has_urls or not ("/" in path or "." in path):
        raise Invalid(
            f"'{redact(name)}' is neither a URL nor a file that exists. "
            "Correct it, or start the line with # to skip it."
        )
    # A missing shard, which each command reports in its own way.
    return beside if os.path.isdir(os.path.dirname(beside) or ".") else path


FORMAT = DocumentFormat(recognise=_recognise, read=_read)
