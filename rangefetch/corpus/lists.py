"""The plain list: one URL, path or pattern on each line. aria2's options may follow a URL."""

import os
import re
from collections.abc import Iterator
from functools import cache
from itertools import islice

from rangefetch.client import notices
from rangefetch.corpus import columns, globs, locations
from rangefetch.corpus.builder import require_room_for
from rangefetch.corpus.columns import FILE_NAMES
from rangefetch.corpus.first_page import FirstPage, named_as_data
from rangefetch.corpus.format import Claim, Document, DocumentFormat
from rangefetch.corpus.locations import ANY_SCHEME, is_url
from rangefetch.corpus.shards import Shard
from rangefetch.corpus.text import at_line, lines
from rangefetch.decoding import most_lines
from rangefetch.digests import Digest
from rangefetch.errors import Invalid
from rangefetch.parsers import braces
from rangefetch.urls import MAX_URL, redact

_NAMES = (".txt", ".lst", ".list", ".csv", ".yaml", ".yml")
_PATH = re.compile(r"""[^\s"<>|=;]*(/[^\s"<>|;]*|\.[A-Za-z]\w*)|[^"<>|;:]*\.(npy|tar|bin)""")
_PREFIXED_URL = re.compile(rf"""([-*\u2022]|\d+[.):]?|(wget|curl)( +-\S+)*)\s+["']?{ANY_SCHEME}://\S+""")
_LISTING = re.compile(r"\d{4}-\d\d-\d\d \d\d:\d\d:\d\d +[\d.]+( \w+)? \S.*")
_OPTION = re.compile(r"([a-z][a-z0-9-]{1,40})=(.*)")
_SECOND_COLUMN = re.compile(rf"\t|[\s,;][\s\"']*{ANY_SCHEME}://|^[^?]*\.(npy|tar|bin|gz)[\s,;]+[^\s./]*$")
_SECOND_URL = re.compile(rf"""\s["']?{ANY_SCHEME}://""")
"""A query may hold a URL, but not after a space."""


def _recognise(page: FirstPage) -> Claim:
    entries = page.lines
    if not page.plain:
        listed = page.binary and any(map(is_url, entries))
    elif named_as_data(page.name):
        listed = bool(entries) and all(is_url(line) and " " not in line for line in entries)
    elif not entries or (page.whole and _is_only_a_header(entries)):
        listed = bool(page.text) or page.name.lower().endswith(_NAMES)
    elif 2 * sum(bool(_PREFIXED_URL.fullmatch(line) or _is_listed_shard(line)) for line in entries) >= len(entries):
        return Claim.CONTENT  # Its first line will be refused, which is better than copying it as a shard.
    else:
        paths = sum(is_url(line) or (len(line) < 1024 and _PATH.fullmatch(line) is not None) for line in entries)
        listed = 2 * paths >= len(entries) or any(map(is_url, entries if len(entries) < 10 else entries[:1]))
    return Claim.GUESS if listed else Claim.NONE


def _is_only_a_header(entries: list[str]) -> bool:
    names = re.split(r"\s*[,;\t|]\s*", entries[0].lower())
    return len(entries) == 1 and all(map(str.isidentifier, names)) and any(name in FILE_NAMES for name in names)


def _is_listed_shard(line: str) -> bool:
    return named_as_data(line) and _LISTING.fullmatch(line) is not None


def _entries(text: str) -> Iterator[tuple[int, str, dict[str, str]]]:
    """Each with the number of its line, and the options that follow it."""
    first = [line for _, line in islice(lines(text), 2)]
    has_header = bool(first) and (first[0].lower() in FILE_NAMES or _is_only_a_header(first))
    latest: tuple[int, str, dict[str, str]] | None = None
    for number, line in islice(lines(text), has_header, None):
        if latest and (option := _OPTION.fullmatch(line)) and is_url(latest[1]):
            latest[2][option[1]] = option[2].strip()
        else:
            yield from [latest] if latest else ()
            latest = number, line, {}
    yield from [latest] if latest else ()


def _read(document: Document) -> None:
    text = document.text
    require_room_for(_entries(text), most_lines(text))
    found = Entries(document, "://" in text and any(is_url(line) for _, line in lines(text)))
    for number, line, options in _entries(text):
        with at_line(number):
            if _is_listed_shard(line):
                raise Invalid("it is the output of `aws s3 ls`, which leaves the bucket out. Give s3://BUCKET/PREFIX/.")
            for option in sorted(options.keys() - {"out", "dir", "checksum"}):
                found.say_once(f"aria2's option {option} is ignored.")
            given = columns.digests([("checksum", options["checksum"])], "") if "checksum" in options else ()
            name = options.get("out") or (locations.steps(line)[-1] if "dir" in options else "")
            called = name and f"{options.get('dir', '')}/{name}"
            found.add(line, tuple(one.digest for one in given), (), called, alone=True)


class Entries:
    """Adds a list's names and patterns to the corpus."""

    def __init__(self, document: Document, has_urls: bool) -> None:
        self._document, self._has_urls, self._room = document, has_urls, braces.MAX_NAMES
        base = document.options.get("mix_base")
        self._base = None if base is None else locations.locate(base.strip())
        self.say_once = cache(notices.say)

    def add(
        self,
        entry: str,
        digests: tuple[Digest, ...] = (),
        sizes: tuple[int, ...] = (),
        called: str = "",
        *,
        alone: bool = False,
    ) -> None:
        """An entry that is `alone` on its line is refused if it seems to have further columns."""
        document = self._document
        if self._base is not None and not is_url(entry) and not entry.startswith("/"):
            is_pattern = "{" in entry or "*" in entry
            entry = f"{self._base.rstrip('/')}/{entry}" if is_pattern else locations.inside(self._base, entry)
        beside = "" if is_url(entry) or entry.startswith("/") else locations.folder_of(document.location)
        is_relative = self._base is None and not (is_url(entry) or entry.startswith(("/", "~")))
        literal = digests or ("{" in entry and globs.has_literal_braces(beside + entry, document.store))
        names = [entry] if literal else braces.expand(entry, self._room)
        self._room -= len(names)
        for name in names:
            if len(name) > MAX_URL:
                raise Invalid(f"it has {len(name):,} characters, over the limit of {MAX_URL:,}")
            if alone and (_SECOND_COLUMN.search(name.partition("?")[0]) or _SECOND_URL.search(name)):
                raise Invalid(f"'{redact(name)}' holds more than a URL or a path. Put just one on each line.")
            location = name if self._base and not is_url(name) else _entry(name, document.location, self._has_urls)
            if not digests:
                document.add_entry(location)
            # A size or a name is not that of a folder, or of each file that a pattern names.
            if digests or ((sizes or called) and len(names) == 1 and location in document.builder):
                document.builder.add([Shard(location, sizes, digests, source=document.location)], bool(digests))
                document.builder.call(location, called)
            if is_relative and location in document.builder:
                document.builder.relative.append(location)


def literal_location(name: str, document: Document) -> str:
    """Of a name that is relative to the list's folder or to --mix-base, and is no pattern."""
    source, base = document.location, document.options.get("mix_base")
    if is_url(name) or name.startswith("/"):
        return locations.locate(name, source)
    if ".." in name.split("/") and locations.is_remote(source):
        raise Invalid(f"'{redact(name)}' leads out of the list's folder")
    if base is not None:
        return locations.inside(locations.locate(base.strip()), name)
    document.builder.relative.append(location := locations.inside(locations.folder_of(source), name))
    return location


def _entry(name: str, source: str, has_urls: bool) -> str:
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
