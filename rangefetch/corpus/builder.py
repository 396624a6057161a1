"""The files that have been named so far, and the corpus that they make."""

import dataclasses
from collections import Counter
from collections.abc import Iterable
from itertools import islice

from rangefetch.corpus.locations import base_name, identity, relative_names
from rangefetch.corpus.shards import Corpus, Shard
from rangefetch.errors import Invalid
from rangefetch.parsers import braces


def require_room(count: int) -> None:
    if count > braces.MAX_NAMES:
        raise Invalid(f"the corpus is over the limit of {braces.MAX_NAMES:,} files. Work on it in parts.")


def require_room_for(entries: Iterable[object], at_most: int) -> None:
    """Counts a long list's entries before any of them is kept. `at_most` is a bound that is quick to find."""
    if at_most > braces.MAX_NAMES:
        require_room(sum(1 for _ in islice(entries, braces.MAX_NAMES + 1)))


class CorpusBuilder:
    def __init__(self) -> None:
        self._shards: dict[str, Shard] = {}
        self._others: dict[str, dict[Shard, None]] = {}
        self._indexes: dict[str, Shard] = {}
        self._lists: dict[str, Shard] = {}
        self._names: dict[str, str] = {}
        self.relative: list[str] = []
        self.sequence: list[str] = []
        self.configs: list[object] = []
        self.folders: list[str] = []
        self.unread: list[str] = []
        self.mentions = 0
        """How often a shard or an index has been named, sound or not."""

    def __contains__(self, location: str) -> bool:
        return identity(location) in self._shards

    def add(self, shards: Iterable[Shard], in_sequence: bool = True) -> None:
        """A file named twice keeps its first position, and every mention that describes it."""
        for shard in shards:
            known = self._shards.setdefault(key := identity(shard.location), shard)
            if shard.described and not known.described:
                self._shards[key] = shard
            elif shard.facts is not None and known.facts is None:  # The first description chooses the check.
                self._shards[key] = shard
                self._others.setdefault(key, {})[known] = None
            elif shard.described and shard != known:
                self._others.setdefault(key, {})[shard] = None
            if in_sequence:
                self.sequence.append(shard.location)
            self.mentions += 1
            require_room(max(len(self._shards), len(self.sequence)))

    def call(self, location: str, name: str) -> None:
        """Give a file the name under which it is written. The first name counts."""
        if name := "/".join(step for step in name.replace("\\", "/").split("/") if step not in ("", ".")):
            self._names.setdefault(location, name)

    def add_index(self, index: Shard) -> None:
        self._indexes[identity(index.location)] = index
        self.mentions += 1

    def add_list(self, location: str) -> None:
        if location:
            self._lists[identity(location)] = Shard(location)

    def corpus(self) -> Corpus:
        if not self.mentions:
            raise Invalid("the corpus names no files")
        shards = [
            dataclasses.replace(shard, others=tuple(self._others[key])) if key in self._others else shard
            for key, shard in self._shards.items()
            if key not in self._indexes
        ]
        files = [*shards, *self._indexes.values()]
        # A column of base names does not tell train/0.npy from val/0.npy, where their URLs do.
        uses = Counter(self._names.values())
        given = {at: name for at, name in self._names.items() if uses[name] == 1 or name != base_name(at)}
        paths = relative_names([file.location for file in files if file.location not in given], self.folders)
        for number, file in enumerate(files):
            name = given.get(file.location, "")
            files[number] = dataclasses.replace(file, name=name or next(paths), given_name=name)
        return Corpus(
            tuple(files[: len(shards)]),
            tuple(files[len(shards) :]),
            tuple(self._lists.values()),
            tuple(self.sequence),
            tuple(self.configs),
            tuple(self.unread),
            tuple(self.relative),
        )
