"""Reading the files that name other files: lists, mixes, configs and indexes.

A document that came from a stream has the empty location, so its relative names start in the current folder.
"""

import functools
from collections.abc import Callable
from typing import BinaryIO

from rangefetch.client.threads import concurrently
from rangefetch.corpus import indexes, kinds, lists, locations
from rangefetch.corpus.gathered import Gathered
from rangefetch.corpus.kinds import Kind
from rangefetch.corpus.shards import OlmoTokens, Shard
from rangefetch.corpus.store import Store, refusal
from rangefetch.errors import Denied, Error, Invalid, NotFound
from rangefetch.formats import levanter, olmo
from rangefetch.parsers import fields
from rangefetch.units import format_size

_THREADS = 16
_MAX_DEPTH = 4

BadIndex = Callable[[str, Invalid], None]


class Documents:
    """`add_entry(location, source)` takes each entry of a list, which may be a glob, a folder or an index."""

    def __init__(
        self,
        store: Store,
        gathered: Gathered,
        add_entry: Callable[[str, str], None],
        mix: tuple[str | None, str | None],
        on_bad_index: BadIndex | None,
    ) -> None:
        self._store = store
        self._gathered = gathered
        self._add_entry = add_entry
        self._mix = mix
        self._on_bad_index = on_bad_index
        self._kinds: dict[str, Kind | None] = {}
        self._depth = 0

    def tell_all(self, wanted: list[str]) -> None:
        self._store.prepare(wanted)
        concurrently(self.tell, wanted, _THREADS)

    def tell(self, location: str) -> Kind | None:
        """None if there is no such file."""
        if location not in self._kinds:
            name = locations.base_name(location)
            try:
                size = self._store.size(location)
                head = self._store.read(location, 0, min(size, kinds.HEAD))
                self._kinds[location] = kinds.tell(head, size, name)
            except NotFound:
                self._kinds[location] = None
            except Error as error:
                # A list that is out of reach for now must not pass for a shard that arrives later.
                lasting = isinstance(error, Denied) or refusal(error) is not None
                if isinstance(error, Invalid) or not (lasting or kinds.named_as_data(name)):
                    raise
                self._kinds[location] = Kind.DATA
        return self._kinds[location]

    def read(self, location: str, named: bool = False) -> bool:
        """False if the file is data. An `index.json` that someone `named` has to be an index."""
        kind = self.tell(location)
        if kind is None or kind is Kind.DATA:
            return False
        if self._depth == _MAX_DEPTH:
            raise Invalid(f"lists name each other more than {_MAX_DEPTH} deep")
        self._depth += 1
        try:
            if self._parse(kind, self._text(location), location):
                return True
            if named and locations.base_name(location) in kinds.INDEX_NAMES:
                raise Invalid("it has no shardlist (wids), shards (MDS) or chunks (litdata)")
            return False
        except Invalid as error:
            placed = _within(locations.show(location), error)
            if self._on_bad_index is None or kind is not Kind.JSON:
                raise placed from None
            self._gathered.mentions += 1
            self._on_bad_index(location, placed)
            return True
        finally:
            self._depth -= 1

    def read_stream(self, stream: BinaryIO, shown: str) -> None:
        data = stream.read(kinds.MAX_DOCUMENT + 1)
        try:
            if len(data) > kinds.MAX_DOCUMENT:
                raise Invalid(f"it is over the limit of {format_size(kinds.MAX_DOCUMENT)}")
            kind = kinds.tell(data[: kinds.HEAD], len(data), "")
            if not self._parse(Kind.LIST if kind is Kind.DATA else kind, kinds.decode(data), ""):
                raise Invalid("it is not a list, an index or a config")
        except Invalid as error:
            raise _within(shown, error) from None

    def _text(self, location: str) -> str:
        size = self._store.size(location)
        if size > kinds.MAX_DOCUMENT:
            raise Invalid(f"it has {format_size(size)}, over the limit of {format_size(kinds.MAX_DOCUMENT)}")
        return kinds.decode(b"".join(self._store.stream(location, 0, size)))

    def _parse(self, kind: Kind, text: str, location: str) -> bool:
        if kind is Kind.JSON:
            return self._json(text, location)
        before = self._gathered.mentions
        if kind is Kind.YAML:
            root = olmo.load_yaml(text)
            if not (isinstance(root, dict) and olmo.is_config(root)):
                raise Invalid("it is YAML, but has neither the data.paths nor the data.datasets of an OLMo config")
            config = indexes.olmo_config(root, location)
            self._gathered.add_config(config, indexes.olmo_shards(config, location))
        elif kind is Kind.MIX:
            paths = lists.read_mix(text, location, *self._mix)
            self._gathered.add(Shard(path, facts=OlmoTokens(), source=location) for path in paths)
        else:
            lists.read_list(text, location, lambda entry: self._add_entry(entry, location or "-"))
        if self._gathered.mentions == before:
            raise Invalid("it names no files")
        if location:
            self._gathered.add_list(location)
        return True

    def _json(self, text: str, location: str) -> bool:
        name = locations.base_name(location)
        strict = kinds.claims_to_be_index(text, name)
        try:
            root = kinds.parse_json(text)
        except Invalid:
            if strict:
                raise
            return False
        if isinstance(root, list) and (not root or (isinstance(root[0], str) and kinds.names_a_shard(root[0]))):
            entries = (fields.text(entry, f"entry {number}") for number, entry in enumerate(root, 1))
            return self._parse(Kind.LIST, "\n".join(entries), location)
        if not isinstance(root, dict):
            return False
        if olmo.is_config(root):
            return self._parse(Kind.YAML, text, location)
        ledger, nested = None, list[str]()
        if "wids_version" in root or "shardlist" in root:
            shards = list(indexes.wids_shards(root, location, functools.partial(self._nested, nested)))
        elif "shards" in root and (name == "index.json" or "version" in root):
            shards = list(indexes.mds_shards(root, location))
        elif "chunks" in root and (name == "index.json" or "config" in root):
            shards = list(indexes.litdata_shards(root, location))
        elif "total_num_rows" in root or name == levanter.LEDGER:
            ledger = levanter.parse_ledger(root)
            shards = list(indexes.levanter_shards(ledger, location, self._store))
        else:
            return False
        if not shards and ledger is None:
            raise Invalid("the index lists no shards")
        for inner in nested:
            self._gathered.add_index(Shard(inner, source=location or "-"))
        if location:
            self._gathered.add_index(Shard(location, facts=ledger))
        self._gathered.add(shards)
        return True

    def _nested(self, seen: list[str], location: str) -> object:
        try:
            root = kinds.parse_json(self._text(location))
        except (Invalid, NotFound) as error:
            raise _within(locations.show(location), error) from None
        seen.append(location)
        return root


def _within(shown: str, error: Error) -> Invalid:
    message = str(error)
    if message.startswith(shown):
        return Invalid(message)
    return Invalid(f"{shown}{', ' if message.startswith('line ') else ': '}{message}")
