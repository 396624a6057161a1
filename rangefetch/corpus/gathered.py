"""The files that have been named so far, and the corpus that they make."""

import dataclasses
from collections.abc import Iterable

from rangefetch.corpus.locations import identity, relative_names
from rangefetch.corpus.shards import MAX_SHARDS, Corpus, Shard
from rangefetch.errors import Invalid
from rangefetch.formats import olmo


def limit(count: int) -> None:
    if count > MAX_SHARDS:
        raise Invalid(f"the corpus is over the limit of {MAX_SHARDS:,} files. Work on it in parts.")


class Gathered:
    def __init__(self) -> None:
        self._shards: dict[str, Shard] = {}
        self._others: dict[str, dict[Shard, None]] = {}
        self._indexes: dict[str, Shard] = {}
        self._lists: dict[str, Shard] = {}
        self._sequence: list[str] = []
        self._configs: list[olmo.Config] = []
        self.folders: list[str] = []
        self.mentions = 0
        """How often a shard or an index has been named, sound or not."""

    def __contains__(self, location: str) -> bool:
        return identity(location) in self._shards

    def add(self, shards: Iterable[Shard], in_sequence: bool = True) -> None:
        """A file named twice keeps its place, and every mention that knows something about it."""
        for shard in shards:
            known = self._shards.setdefault(key := identity(shard.location), shard)
            if known.facts is None and shard.facts is not None:
                self._shards[key] = shard
            elif shard.facts is not None and shard != known:
                self._others.setdefault(key, {})[shard] = None
            if in_sequence:
                self._sequence.append(shard.location)
            self.mentions += 1
            limit(max(len(self._shards), len(self._sequence)))

    def add_config(self, config: olmo.Config, shards: Iterable[Shard]) -> None:
        self._configs.append(config)
        self._sequence += config.train.paths
        self.add(shards, in_sequence=False)

    def add_index(self, index: Shard) -> None:
        self._indexes[identity(index.location)] = index
        self.mentions += 1

    def add_list(self, location: str) -> None:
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
            tuple(self._sequence),
            tuple(self._configs),
        )
