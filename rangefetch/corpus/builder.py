"""The files that have been named so far, and the corpus that they make."""

import dataclasses
from collections.abc import Iterable

from rangefetch.corpus.locations import identity, relative_names
from rangefetch.corpus.shards import Corpus, Shard
from rangefetch.errors import Invalid
from rangefetch.parsers import braces


def require_room(count: int) -> None:
    if count > braces.MAX_NAMES:
        raise Invalid(f"the corpus is over the limit of {braces.MAX_NAMES:,} files. Work on it in parts.")


class CorpusBuilder:
    def __init__(self) -> None:
        self._shards: dict[str, Shard] = {}
        self._others: dict[str, dict[Shard, None]] = {}
        self._indexes: dict[str, Shard] = {}
        self._lists: dict[str, Shard] = {}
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
        names = relative_names([file.location for file in files], self.folders)
        files = [dataclasses.replace(file, name=name) for file, name in zip(files, names, strict=True)]
        return Corpus(
            tuple(files[: len(shards)]),
            tuple(files[len(shards) :]),
            tuple(self._lists.values()),
            tuple(self.sequence),
            tuple(self.configs),
            tuple(self.unread),
        )
