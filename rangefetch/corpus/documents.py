"""Telling documents from data, and handing each to its format."""

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import BinaryIO

from rangefetch import sniff
from rangefetch.client.threads import concurrently
from rangefetch.corpus import lists, locations, locks, sums, tables
from rangefetch.corpus.builder import CorpusBuilder, require_room_for
from rangefetch.corpus.first_page import FirstPage, named_as_data
from rangefetch.corpus.format import Claim, Document, DocumentFormat
from rangefetch.corpus.store import Store, refusal
from rangefetch.corpus.text import (
    EMPTY,
    GZIP,
    MAX_DOCUMENT,
    decode,
    in_file,
    parse_json,
    read_text,
    unpacked,
    unpacked_start,
)
from rangefetch.errors import Denied, Error, Invalid, NotFound
from rangefetch.parsers import fields
from rangefetch.ranges import PAGE
from rangefetch.units import format_size

_THREADS = 16
_MAX_DEPTH = 4
_DATA, _JSON = DocumentFormat(), DocumentFormat()
"""The two verdicts on a first page that name no format. JSON gets its format once it is parsed."""

_LISTS = (locks.FORMAT, sums.FORMAT, tables.RECORDS, tables.TABLE, lists.FORMAT)
_NO_LIST = (".tar.gz", ".npy.gz", ".bin.gz")

BadIndex = Callable[[str, Invalid], None]


class Documents:
    """`add_entry(location, source)` takes each entry of a list."""

    def __init__(
        self,
        store: Store,
        formats: Sequence[DocumentFormat],
        options: Mapping[str, str | None],
        add_entry: Callable[[str, str], None],
        on_bad_index: BadIndex | None,
    ) -> None:
        self._store, self._formats, self._options = store, formats, options
        self._add_entry, self._on_bad_index = add_entry, on_bad_index
        self._json_keys = re.compile("|".join(one.json_keys for one in formats if one.json_keys))
        self._kinds: dict[str, DocumentFormat | None] = {}
        self._depth = 0
        self.texts: set[str] = set()
        """The files that were identified, and could be documents of some kind."""
        self.builder = CorpusBuilder()
        self.index_names = tuple(dict.fromkeys(one.index_name for one in formats if one.index_name))

    def identify_all(self, wanted: list[str]) -> None:
        self._store.prepare(wanted)
        concurrently(self.identify, wanted, _THREADS)

    def identify(self, location: str) -> DocumentFormat | None:
        """None if there is no such file. Reads one page, which asking a remote file's size fetches anyway."""
        if location not in self._kinds:
            name = locations.base_name(location)
            try:
                size = self._store.size(location)
                self._kinds[location] = self._kind(head := self._store.read(location, 0, min(size, PAGE)), size, name)
                if _could_be_document(head, size, name):
                    self.texts.add(location)
            except NotFound:
                self._kinds[location] = None
            except Error as error:
                # A list that is out of reach for now must not be taken for a shard.
                lasting = isinstance(error, Denied) or refusal(error)
                if isinstance(error, Invalid) or not (lasting or named_as_data(name)):
                    raise
                self._kinds[location] = _DATA
        return self._kinds[location]

    def read(self, location: str, named: bool = False) -> bool:
        """False if the file is data. One with an index's name must be an index if the user `named` it."""
        kind = self.identify(location)
        if kind is None or kind is _DATA:
            return False
        if self._depth == _MAX_DEPTH:
            raise Invalid(f"lists name each other more than {_MAX_DEPTH} deep")
        self._depth += 1
        try:
            if self._parse(kind, read_text(self._store, location), location):
                return True
            if named and locations.base_name(location) in self.index_names:
                *keys, last = (one.index_key for one in self._formats if one.index_key)
                raise Invalid(f"it has no {', '.join(keys)} or {last}")
            return False
        except Invalid as error:
            placed = in_file(locations.show(location), error)
            if self._on_bad_index is None or kind is not _JSON:
                raise placed from None
            self.builder.mentions += 1
            self._on_bad_index(location, placed)
            return True
        finally:
            self._depth -= 1

    def read_stream(self, stream: BinaryIO, shown: str) -> None:
        data = stream.read(MAX_DOCUMENT + 1)
        try:
            if len(data) > MAX_DOCUMENT:
                raise Invalid(f"it is over the limit of {format_size(MAX_DOCUMENT)}")
            kind = self._kind((data := unpacked(data, MAX_DOCUMENT))[:PAGE], len(data), "")
            if not self._parse(lists.FORMAT if kind is _DATA else kind, decode(data), ""):
                raise Invalid("it is not a list, an index or a config")
        except Invalid as error:
            raise in_file(shown, error) from None

    def _kind(self, data: bytes, size: int, name: str) -> DocumentFormat:
        if data.startswith(GZIP) and name.lower().endswith(".gz") and not name.lower().endswith(_NO_LIST):
            start = unpacked_start(data, PAGE)
            kind = self._kind(start, len(start) + (size > PAGE or len(start) == PAGE), name[:-3]) if start else _DATA
            has_columns = kind is lists.FORMAT and name.lower().endswith((".csv.gz", ".tsv.gz")) and b"," in start
            return kind if kind in _LISTS and not has_columns else _DATA
        page = FirstPage(data, size, name)
        if page.text.lstrip().startswith("<") or sniff.recognise(data) == sniff.LFS_POINTER:
            return _DATA
        if name in self.index_names:
            return _JSON
        claims = [(Claim.NONE, _DATA), (Claim.CONTENT if self._may_be_index(page) else Claim.NONE, _JSON)]
        claims += ((one.recognise(page), one) for one in (*_LISTS, *self._formats))
        kind = max(claims, key=lambda pair: pair[0])[1]
        return _JSON if page.json and kind.recognise_json else kind

    def _may_be_index(self, page: FirstPage) -> bool:
        has_key = self._json_keys.search(page.text) is not None
        if _starts_as_an_array(page.text):
            return True
        if not page.json:
            return page.plain and page.name.lower().endswith(".json") and (has_key or not page.lines)
        return has_key or (page.whole and not named_as_data(page.name))

    def _parse(self, kind: DocumentFormat, text: str, location: str) -> bool:
        source, before = location or "-", self.builder.mentions
        document = Document(
            location, text, self._store, self._options, self.builder, lambda entry: self._add_entry(entry, source)
        )
        if kind is _JSON:
            kind, document = self._json(document)
        if kind is _DATA:
            return False
        kind.read(document)
        if not kind.index_name:
            if self.builder.mentions == before:
                raise Invalid("it names no files" if text.strip() else EMPTY)
            self.builder.add_list(location)
        return True

    def _json(self, document: Document) -> tuple[DocumentFormat, Document]:
        text, name = document.text, locations.base_name(document.location)
        if is_array := _starts_as_an_array(text[:PAGE]):
            require_room_for(re.finditer(r'"\s*[,\]]', text), text.count(",") + 1)
        try:
            root = parse_json(text)
        except Invalid:
            has_key = not named_as_data(name) and self._json_keys.search(text, 0, PAGE)
            if has_key or (is_array and not named_as_data(name)) or name in self.index_names or not text.strip():
                raise
            return _DATA, document
        if isinstance(root, list) and (not root or (isinstance(root[0], str) and _names_a_shard(root[0]))):
            entries = (fields.text(entry, f"entry {number}") for number, entry in enumerate(root, 1))
            return lists.FORMAT, dataclasses.replace(document, text="\n".join(entries))
        for one in self._formats:
            if isinstance(root, dict) and one.recognise_json and one.recognise_json(root, name):
                return one, dataclasses.replace(document, json=root)
        return _DATA, document


def _could_be_document(head: bytes, size: int, name: str) -> bool:
    """Whether it is text, other than a damaged shard or records of prose."""
    if head.startswith(GZIP):
        head, name = unpacked_start(head, PAGE), name.removesuffix(".gz")
    page = FirstPage(head, size, name)
    is_text = not page.binary or name.lower().endswith((".csv", ".tsv", ".txt"))
    if not is_text or not page.lines or size > MAX_DOCUMENT or sniff.recognise(head):
        return False
    if name.lower().endswith(".jsonl"):
        names_a_shard = any(map(named_as_data, re.findall(r':\s*"([^"\s]+)"', page.text)))
        return names_a_shard or tables.TEXT_NAMES.isdisjoint(re.findall(r'"(\w+)"\s*:', page.text))
    return not named_as_data(name)


def _starts_as_an_array(text: str) -> bool:
    """Of files. A comment before it is no JSON, which its reader should be told."""
    entry = re.match(r'(?:\s|(?:#|//|```).*\n)*\[(?:\s|(?:#|//).*\n)*"([^"]*)', text)
    return entry is not None and _names_a_shard(entry[1])


def _names_a_shard(text: str) -> bool:
    return locations.is_url(text) or named_as_data(text)
