"""A corpus's files and folders, numbered. No I/O."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rangefetch.corpus import Shard
from rangefetch.corpus.destination import check_name
from rangefetch.corpus.download import name_clashes
from rangefetch.errors import Invalid
from rangefetch.mount import wire
from rangefetch.protocol.lock import LockedFile


class File(NamedTuple):
    url: str
    path: str
    locked: LockedFile | None
    sizes: tuple[int, ...] | None = ()
    """As `Shard.agreed_sizes`."""


@dataclass
class Folder:
    parent: int
    children: dict[bytes, int] = field(default_factory=dict)
    names: list[bytes] = field(default_factory=list)
    """Sorted, for listings that go on from a place."""


class Tree:
    """A folder's number is its inode. A file's is not, because each of its versions has an inode of its own."""

    def __init__(self, shards: Sequence[Shard]) -> None:
        self.folders = {wire.ROOT: Folder(wire.ROOT)}
        self.files: dict[int, File] = {}
        if clashes := name_clashes(list(shards)):
            number, why = min(clashes.items())
            raise Invalid(f"{shards[number].shown}: {why}")
        for shard in shards:
            self._add(shard)
        for folder in self.folders.values():
            folder.names = sorted(folder.children)

    @property
    def last_number(self) -> int:
        return len(self.folders) + len(self.files)

    def _add(self, shard: Shard) -> None:
        if not shard.remote:
            raise Invalid(
                f"{shard.shown} is a local file. Name it through a source, such as the daemon's --source NAME=file:///FOLDER."
            )
        check_name(shard.name)
        *steps, name = os.fsencode(shard.name).split(b"/")
        if max(map(len, (*steps, name))) > wire.MAX_NAME:
            raise Invalid(f"{shard.shown}: a part of its name is over the limit of {wire.MAX_NAME} bytes")
        number = wire.ROOT
        for step in steps:
            parent, number = number, self.folders[number].children.setdefault(step, self.last_number + 1)
            if number not in self.folders:
                self.folders[number] = Folder(parent)
        self.folders[number].children[name] = self.last_number + 1
        locked = next((one.locked for one in (shard, *shard.others) if one.locked), None)
        self.files[self.last_number + 1] = File(shard.location, shard.name, locked, shard.agreed_sizes)
