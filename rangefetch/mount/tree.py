"""A corpus's files and folders, numbered. No I/O.

They are packed into a few arrays, which forks share for good. Each server would copy the objects that it touched.
"""

import marshal
import os
import posixpath
from array import array
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import fields
from email.utils import parsedate_to_datetime
from operator import itemgetter
from typing import NamedTuple

from rangefetch.corpus import Shard
from rangefetch.corpus.destination import check_name
from rangefetch.corpus.download import name_clashes
from rangefetch.errors import Invalid
from rangefetch.mount import wire
from rangefetch.protocol.lock import LockedFile

KINDS = 256
"""A file's kind stands for its name's extension, since files with one extension are read alike."""
FOLDER, WEIGHTS = 0, 1
UNKNOWN = -1

_OF_WEIGHTS = (b".safetensors", b".gguf", b".pt", b".pth", b".ckpt")
_LOCKED_FIELDS = [field.name for field in fields(LockedFile)][1:]


class File(NamedTuple):
    url: str
    path: str
    locked: LockedFile | None
    sizes: tuple[int, ...] | None = ()
    """As `Shard.agreed_sizes`."""


class _Strings:
    def __init__(self) -> None:
        self._all, self._ends = bytearray(), array("Q", [0])

    def append(self, text: bytes) -> None:
        self._all += text
        self._ends.append(len(self._all))

    def __getitem__(self, number: int) -> bytes:
        return bytes(self._all[self._ends[number] : self._ends[number + 1]])


class Tree:
    """A folder's children have consecutive numbers, in the order of their names. The root is `wire.ROOT`."""

    def __init__(
        self, shards: Sequence[Shard], listed: Mapping[str, tuple[int, float]], leave_out: Callable[[str], None]
    ) -> None:
        """`listed` has sizes and times by URL. `leave_out` is told of each shard that cannot be a file, and why."""
        self.parents, self.kinds = array("I"), bytearray()
        self.sizes, self.times = array("q"), array("d")
        """What a listing or a lock says of each file, or else UNKNOWN."""
        self.files = 0
        self._names, self._rows, self._children = _Strings(), _Strings(), dict[int, range]()
        self._extensions = dict.fromkeys(_OF_WEIGHTS, WEIGHTS)
        self._base = shards[0].location.removesuffix(shards[0].name)
        contents = _by_folder(shards, leave_out)
        self._add(0, b""), self._add(wire.ROOT, b"")  # type: ignore[func-returns-value]
        waiting = deque([(wire.ROOT, b"")])
        while waiting:
            folder, path = waiting.popleft()
            first = len(self.kinds)
            for name, shard in sorted(contents.pop(path, ()), key=itemgetter(0)):
                if shard is None:
                    waiting.append((len(self.kinds), posixpath.join(path, name)))
                    self._add(folder, name)
                else:
                    self._add_file(folder, name, shard, listed.get(shard.location, (UNKNOWN, 0.0)))
            self._children[folder] = range(first, len(self.kinds))
        if not self.files:
            raise Invalid("no file of the corpus can be mounted")

    def _add(
        self, parent: int, name: bytes, kind: int = FOLDER, row: bytes = b"", facts: tuple[int, float] = (0, 0.0)
    ) -> None:
        self.parents.append(parent)
        self.kinds.append(kind)
        self.sizes.append(facts[0])
        self.times.append(facts[1])
        self._names.append(name)
        self._rows.append(row)

    def _add_file(self, parent: int, name: bytes, shard: Shard, facts: tuple[int, float]) -> None:
        extension = posixpath.splitext(name)[1].lower()
        if extension not in self._extensions and len(self._extensions) < KINDS - 1:
            self._extensions[extension] = len(self._extensions)
        url, values = None if shard.location == self._base + shard.name else shard.location, None
        if locked := next((one.locked for one in (shard, *shard.others) if one.locked), None):
            values = None if locked.url == shard.location else locked.url, *map(locked.__getattribute__, _LOCKED_FIELDS)
            facts = locked.size, _time_of(locked.modified)
        row = url, values, shard.agreed_sizes
        packed = b"" if row == (None, None, ()) else marshal.dumps(row)
        self._add(parent, name, self._extensions.get(extension, KINDS - 1), packed, facts)
        self.files += 1

    def __len__(self) -> int:
        return len(self.kinds)

    def is_folder(self, number: int) -> bool:
        return number in self._children

    def child(self, folder: int, name: bytes) -> int | None:
        children = self._children[folder]
        at = bisect_left(children, name, key=self._names.__getitem__)
        return children[at] if at < len(children) and self._names[children[at]] == name else None

    def entries(self, folder: int, first: int) -> Iterator[tuple[bytes, int, bool]]:
        """As `wire.directory` takes them."""
        yield from [(b".", folder, True), (b"..", self.parents[folder], True)][first:]
        for number in self._children[folder][max(first - 2, 0) :]:
            yield self._names[number], number, number in self._children

    def file(self, number: int) -> File:
        steps, at = deque[bytes](), number
        while at != wire.ROOT:
            steps.appendleft(self._names[at])
            at = self.parents[at]
        path = os.fsdecode(b"/".join(steps))
        url, values, sizes = marshal.loads(row) if (row := self._rows[number]) else (None, None, ())
        url = url or self._base + path
        return File(url, path, LockedFile(values[0] or url, *values[1:]) if values else None, sizes)


def _by_folder(
    shards: Sequence[Shard], leave_out: Callable[[str], None]
) -> dict[bytes, list[tuple[bytes, Shard | None]]]:
    """By path, each folder's names. A folder among them has no shard."""
    named = []
    for shard in shards:
        try:
            check_name(shard.name)
            if max(map(len, os.fsencode(shard.name).split(b"/"))) > wire.MAX_NAME:
                raise Invalid(f"a part of its name is over the limit of {wire.MAX_NAME} bytes")
            named.append(shard)
        except Invalid as error:
            leave_out(f"{shard.shown} is left out: {error}")
    clashes, contents = name_clashes(named), defaultdict[bytes, list[tuple[bytes, Shard | None]]](list)
    for number, shard in enumerate(named):
        if number in clashes:
            leave_out(f"{shard.shown} is left out: {clashes[number]}")
            continue
        path, is_new = os.fsencode(shard.name), True
        entry: Shard | None = shard
        while path and is_new:
            path, _, name = path.rpartition(b"/")
            is_new = path not in contents
            contents[path].append((name, entry))
            entry = None
    return contents


def _time_of(modified: str) -> float:
    try:
        return parsedate_to_datetime(modified).timestamp()
    except (ValueError, OverflowError):
        return 0.0
