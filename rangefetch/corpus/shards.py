"""What reading a corpus yields."""

from dataclasses import dataclass, field

from rangefetch.corpus import locations
from rangefetch.protocol.lock import LockedFile


@dataclass(frozen=True, slots=True)
class Shard:
    """One file of a corpus."""

    location: str
    """A normalized URL or a local path. It may hold secrets: print `shown`."""
    sizes: tuple[int, ...] = ()
    """Every size that agrees with an index; none if it gives none."""
    digests: tuple[tuple[str, str], ...] = ()
    """The (algorithm, hex digest) pairs that an index gives."""
    facts: object = None
    """What else its format knows of the contents. Hashable; its type selects the check."""
    source: str = ""
    """The location of the index, list or config that names the file."""
    name: str = ""
    """`given_name`, or else the path below the folder that the other files share. Untrusted, and not always unique."""
    others: tuple["Shard", ...] = ()
    """The same file as further indexes, entries or configs describe it. They need not agree."""
    samples: int | None = None
    """The count that a tar's index gives."""
    locked: LockedFile | None = field(default=None, hash=False)
    given_name: str = ""
    """What a list or a lock calls it."""

    @property
    def described(self) -> bool:
        """Whether more than its name is known."""
        return bool(self.facts is not None or self.sizes or self.digests)

    @property
    def agreed_sizes(self) -> tuple[int, ...] | None:
        """The sizes that all its descriptions allow. Empty if none gives one, and None if they disagree."""
        given = [one.sizes for one in (self, *self.others) if one.sizes]
        return tuple(size for size in given[0] if all(size in sizes for sizes in given)) or None if given else ()

    @property
    def all_digests(self) -> list[tuple[str, str]]:
        return list(dict.fromkeys(digest for one in (self, *self.others) for digest in one.digests))

    @property
    def remote(self) -> bool:
        return locations.is_remote(self.location)

    @property
    def shown(self) -> str:
        return locations.show(self.location)


@dataclass(frozen=True, slots=True)
class Corpus:
    shards: tuple[Shard, ...]
    """The data, each file once, in the order of first mention."""
    indexes: tuple[Shard, ...] = ()
    """The files that a loader opens to find the data."""
    lists: tuple[Shard, ...] = ()
    """The lists, mixes and configs that were read."""
    sequence: tuple[str, ...] = ()
    """The locations of the training data in the order given, with repeats."""
    configs: tuple[object, ...] = ()
    """What each training config says of its run, in its format's own type."""
    unread: tuple[str, ...] = ()
    """The shards that were named alone and may be lists, in a form that no format knows."""
    relative: tuple[str, ...] = ()
    """The locations that were looked for beside a list, since it has relative names and there was no --mix-base."""

    @property
    def urls(self) -> list[str]:
        """Everything that must be cached for the corpus to be read with its origin off."""
        files = (*self.lists, *self.indexes, *self.shards)
        return list(dict.fromkeys(file.location for file in files if file.remote))
