"""The CORPUS arguments of prefetch, get and check.

An argument is expanded to locations. One that is named on its own is told by its first page. The members of a
pattern, a folder or a list are data unless their names suggest otherwise, so that they cost no request.
"""

import dataclasses
import os
import stat
import sys
from collections.abc import Callable, Iterable, Sequence
from typing import BinaryIO

from rangefetch import urls
from rangefetch.corpus import indexes, kinds, lists, locations, patterns
from rangefetch.corpus.kinds import Kind
from rangefetch.corpus.locations import identity
from rangefetch.corpus.parallel import each
from rangefetch.corpus.shards import MAX_SHARDS, Corpus, OlmoTokens, Shard
from rangefetch.corpus.store import Store, refusal
from rangefetch.errors import Denied, Error, Invalid, NotFound
from rangefetch.formats import fields, levanter, olmo
from rangefetch.units import format_size

_FEW = 64
"""Up to this many arguments are all looked at. More come from a shell, and count as a pattern's."""
_THREADS = 16
_DOCUMENT_NAMES = (".json", ".yaml", ".yml", ".txt")

BadIndex = Callable[[str, Invalid], None]


def read_corpus(
    arguments: Sequence[str],
    store: Store,
    *,
    mix_base: str | None = None,
    tokenizer: str | None = None,
    on_bad_index: BadIndex | None = None,
) -> Corpus:
    """Raises Invalid, naming the file and the line or key, for whatever cannot be understood.

    A shard that is missing is no error here. With `on_bad_index`, nor is a damaged index: its location and
    the error go there, and the rest is read.
    """
    reader = _Reader(store, mix_base, tokenizer, on_bad_index)
    reader.read(arguments)
    return reader.corpus()


class _Reader:
    def __init__(
        self, store: Store, mix_base: str | None, tokenizer: str | None, on_bad_index: BadIndex | None
    ) -> None:
        self._store = store
        self._mix = mix_base, tokenizer
        self._on_bad_index = on_bad_index
        self._shards: dict[str, Shard] = {}
        self._indexes: dict[str, Shard] = {}
        self._lists: dict[str, Shard] = {}
        self._sequence: list[str] = []
        self._configs: list[olmo.Config] = []
        self._folders: list[str] = []
        self._kinds: dict[str, Kind | None] = {}
        self._schemes = {"", *urls.RESERVED}
        self._bad_indexes = 0

    def read(self, arguments: Sequence[str]) -> None:
        named: list[tuple[str, bool]] = []
        for argument in arguments:
            literal = os.path.lexists(argument)
            names = [argument] if literal else patterns.expand(argument.strip(), MAX_SHARDS - len(named))
            alone = literal or "{" not in argument
            named += ((locations.locate(name), alone) for name in names)
        self._store.prepare(location for location, _ in named)
        looks = [_worth_a_look(location, alone and len(named) <= _FEW) for location, alone in named]
        wanted = [location for (location, _), look in zip(named, looks, strict=True) if look]
        self._tell_all([place for place in wanted if locations.is_remote(place) and "*" not in place])
        for (location, _), look in zip(named, looks, strict=True):
            if location == "-":
                self._stream(sys.stdin.buffer, "standard input")
            else:
                self._add(location, "", look)

    def corpus(self) -> Corpus:
        shards = [shard for key, shard in self._shards.items() if key not in self._indexes]
        if not (shards or self._indexes or self._bad_indexes):
            raise Invalid("the corpus names no files")
        files = [*shards, *self._indexes.values()]
        names = locations.relative_names([file.location for file in files], self._folders)
        files = [dataclasses.replace(file, name=name) for file, name in zip(files, names, strict=True)]
        return Corpus(
            tuple(files[: len(shards)]),
            tuple(files[len(shards) :]),
            tuple(self._lists.values()),
            tuple(self._sequence),
            tuple(self._configs),
        )

    def _add(self, location: str, source: str, look: bool) -> None:
        remote = locations.is_remote(location)
        if patterns.is_glob(location, "*" if source else "*?["):
            if found := list(patterns.matches(location, self._store)):
                self._members(found, source, look=not source and len(found) <= _FEW)
                return
            if "*" in location:
                raise Invalid(f"no file matches '{locations.show(location)}'")
        if locations.is_folder_url(location) or (not remote and os.path.isdir(location)):
            self._folder(location, source)
        elif not look:
            self._keep([Shard(location, source=source)])
        elif not remote and _is_pipe(location):
            with open(location, "rb") as pipe:
                self._stream(pipe, locations.show(location))
        elif self._tell(location) is None and not source and not kinds.named_as_data(location):
            self._absent(location)
        elif not self._document(location):
            self._keep([Shard(location, source=source)])

    def _absent(self, location: str) -> None:
        """An argument that is no file may be a folder without its slash."""
        if not locations.is_remote(location):
            raise Invalid(f"'{locations.show(location)}' is neither a URL nor a file that exists")
        try:
            if "." not in locations.base_name(location) or location.startswith("s3://"):
                self._folder(location + "/", "")
                return
        except (_EmptyFolder, Denied):
            pass
        self._keep([Shard(location)])

    def _folder(self, folder: str, source: str) -> None:
        if locations.is_remote(folder) and not folder.startswith("s3://"):
            candidates = (locations.inside(folder, name) for name in kinds.INDEX_NAMES)
            files = [file for file in candidates if "?" not in folder and self._tell(file) is not None]
            if not files:
                raise _EmptyFolder(
                    f"'{locations.show(folder)}' has no index.json, and only S3 and local folders can be "
                    "listed. Use a brace range such as {000..127}, or a list."
                )
        else:
            files = []
            for file in self._store.walk(folder if folder.endswith("/") else folder + "/"):
                files.append(file)
                _limit(len(files))
            if not files:
                raise _EmptyFolder(f"there is no file under '{locations.show(folder)}'")
        self._folders.append(folder)
        self._members(files, source, look=False)

    def _members(self, files: list[str], source: str, look: bool) -> None:
        """Indexes come first, since they know more about the other files."""
        named = [file for file in files if _is_index_name(file) or (look and _worth_a_look(file, False))]
        self._tell_all(named)
        named.sort(key=lambda file: file.count("/"))  # A ledger speaks for the ledgers below it.
        documents = {file for file in named if identity(file) not in self._shards and self._document(file)}
        rest = (file for file in files if file not in documents)
        self._keep(
            Shard(file, source=source) for file in rest if not documents or identity(file) not in self._shards
        )

    def _keep(self, shards: Iterable[Shard], in_sequence: bool = True) -> None:
        for shard in shards:
            known = self._shards.setdefault(key := identity(shard.location), shard)
            if known.facts is None and shard.facts is not None:
                self._shards[key] = shard
            if in_sequence:
                self._sequence.append(shard.location)
            _limit(max(len(self._shards), len(self._sequence)))

    def _tell_all(self, wanted: list[str]) -> None:
        self._store.prepare(wanted)
        each(self._tell, [place for place in wanted if not locations.is_folder_url(place)], _THREADS)

    def _tell(self, location: str) -> Kind | None:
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

    def _text(self, location: str) -> str:
        size = self._store.size(location)
        if size > kinds.MAX_DOCUMENT:
            raise Invalid(f"it has {format_size(size)}, over the limit of {format_size(kinds.MAX_DOCUMENT)}")
        return kinds.decode(b"".join(self._store.stream(location, 0, size)))

    def _stream(self, stream: BinaryIO, shown: str) -> None:
        data = stream.read(kinds.MAX_DOCUMENT + 1)
        try:
            if len(data) > kinds.MAX_DOCUMENT:
                raise Invalid(f"it is over the limit of {format_size(kinds.MAX_DOCUMENT)}")
            kind = kinds.tell(data[: kinds.HEAD], len(data), "")
            if not self._parse(Kind.LIST if kind is Kind.DATA else kind, kinds.decode(data), ""):
                raise Invalid("it is not a list, an index or a config")
        except Invalid as error:
            raise _within(shown, error) from None

    def _document(self, location: str) -> bool:
        """Reads a list, an index or a config. False if the file is none of these."""
        kind, name = self._tell(location), locations.base_name(location)
        if kind is None or kind is Kind.DATA:
            return False
        try:
            return self._parse(kind, self._text(location), location)
        except Invalid as error:
            error = _within(locations.show(location), error)
            if self._on_bad_index is None or not (kind is Kind.JSON or name in kinds.INDEX_NAMES):
                raise error from None
            self._bad_indexes += 1
            self._on_bad_index(location, error)
            return True

    def _parse(self, kind: Kind, text: str, location: str) -> bool:
        name = locations.base_name(location)
        if kind is Kind.JSON or name in kinds.INDEX_NAMES:
            return self._json(text, location, strict=kinds.claims_to_be_index(text, name))
        before = len(self._sequence) + len(self._indexes) + self._bad_indexes
        if kind is Kind.YAML:
            root = olmo.load_yaml(text)
            if not (isinstance(root, dict) and olmo.is_config(root)):
                raise Invalid(
                    "it is YAML, but has neither the data.paths nor the data.datasets of an OLMo config"
                )
            self._config(root, location)
        elif kind is Kind.MIX:
            paths = lists.read_mix(text, location, *self._mix)
            self._keep(Shard(path, facts=OlmoTokens(), source=location) for path in paths)
        else:
            lists.read_list(text, location, lambda entry: self._entry(entry, location or "-"))
        if before == len(self._sequence) + len(self._indexes) + self._bad_indexes:
            raise Invalid("it names no files")
        if location:
            self._lists[identity(location)] = Shard(location)
        return True

    def _entry(self, location: str, source: str) -> None:
        scheme = location.partition("://")[0] if locations.is_remote(location) else ""
        if scheme not in self._schemes:  # A source or a typing error: only the daemon can tell.
            self._schemes.add(scheme)
            self._store.check_source(location)
        self._add(location, source, _is_index_name(location))

    def _config(self, root: dict[object, object], location: str) -> None:
        config = indexes.olmo_config(root, location)
        self._configs.append(config)
        self._sequence += config.train.paths
        self._keep(indexes.olmo_shards(config, location), in_sequence=False)

    def _json(self, text: str, location: str, strict: bool) -> bool:
        try:
            root = kinds.parse_json(text)
        except Invalid:
            if strict:
                raise
            return False
        facts = None
        if isinstance(root, list) and root and isinstance(root[0], str) and kinds.is_url(root[0]):
            entries = (fields.text(entry, f"entry {number}") for number, entry in enumerate(root, 1))
            return self._parse(Kind.LIST, "\n".join(entries), location)
        if not isinstance(root, dict):
            return False
        if olmo.is_config(root):
            return self._parse(Kind.YAML, text, location)
        if "wids_version" in root or "shardlist" in root:
            shards = list(indexes.wids_shards(root, location, self._nested))
        elif "shards" in root and (strict or "version" in root):
            shards = list(indexes.mds_shards(root, location))
        elif "chunks" in root and (locations.base_name(location) == "index.json" or "config" in root):
            shards = list(indexes.litdata_shards(root, location))
        elif "total_num_rows" in root or locations.base_name(location) == levanter.LEDGER:
            facts = levanter.parse_ledger(root)
            shards = list(indexes.levanter_shards(facts, location, self._store))
        else:
            return False
        if not shards and facts is None:
            raise Invalid("the index lists no shards")
        if location:
            self._indexes[identity(location)] = Shard(location, facts=facts)
        self._keep(shards)
        return True

    def _nested(self, location: str) -> object:
        try:
            root = kinds.parse_json(self._text(location))
        except (Invalid, NotFound) as error:
            raise _within(locations.show(location), error) from None
        self._indexes[identity(location)] = Shard(location)
        return root


class _EmptyFolder(Invalid):
    pass


def _within(shown: str, error: Error) -> Invalid:
    message = str(error)
    if message.startswith(shown):
        return Invalid(message)
    return Invalid(f"{shown}{', ' if message.startswith('line ') else ': '}{message}")


def _limit(count: int) -> None:
    if count > MAX_SHARDS:
        raise Invalid(f"the corpus is over the limit of {MAX_SHARDS:,} files. Work on it in parts.")


def _is_index_name(location: str) -> bool:
    return locations.base_name(location).endswith(kinds.INDEX_NAMES)


def _worth_a_look(location: str, alone: bool) -> bool:
    return alone or locations.base_name(location).lower().endswith(_DOCUMENT_NAMES)


def _is_pipe(path: str) -> bool:
    try:
        return stat.S_ISFIFO(os.stat(path).st_mode)
    except OSError:
        return False
