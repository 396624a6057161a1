"""What reading a corpus yields."""

from dataclasses import dataclass

from rangefetch.corpus import locations
from rangefetch.formats import litdata, olmo
from rangefetch.parsers import braces

MAX_SHARDS = braces.MAX_NAMES


@dataclass(frozen=True, slots=True)
class Shard:
    """One file of a corpus."""

    location: str
    """A normalized URL or a local path. It may hold secrets: print `shown`."""
    size: int | None = None
    """The size that an index gives."""
    digests: tuple[tuple[str, str], ...] = ()
    """The (algorithm, hex digest) pairs that an index gives."""
    facts: object = None
    """What else is known of the contents. Its type says the format: one of those below, or a parser's own."""
    source: str = ""
    """The location of the index, list or config that names the file."""
    name: str = ""
    """The path below the folder that all the corpus's files share. Untrusted, and not always unique."""
    others: tuple["Shard", ...] = ()
    """The same file as further indexes, entries or configs describe it. They need not agree."""

    @property
    def sizes(self) -> tuple[int, ...]:
        """Every size that agrees with the index; none if it gives none."""
        if isinstance(self.facts, litdata.Chunk):
            return () if self.facts.packed else self.facts.sizes
        return () if self.size is None else (self.size,)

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
    configs: tuple[olmo.Config, ...] = ()
    """The OLMo configs among the arguments. Their paths are locations."""

    @property
    def urls(self) -> list[str]:
        """Everything that must be cached for the corpus to be read with its origin off."""
        files = (*self.lists, *self.indexes, *self.shards)
        return list(dict.fromkeys(file.location for file in files if file.remote))


@dataclass(frozen=True, slots=True)
class OlmoTokens:
    """A file that OLMo reads as a bare array. A mix says no more than that."""

    dtype: str | None = None
    sequence_length: int | None = None
    vocab_size: int | None = None
    embedding_size: int | None = None


@dataclass(frozen=True, slots=True)
class OlmoMask:
    """One byte for each token of the file at `tokens`."""

    tokens: str
    item_size: int
    sequence_length: int


@dataclass(frozen=True, slots=True)
class WidsShard:
    samples: int
    url: str
    """As wids spells it, which decides the name in its cache."""


@dataclass(frozen=True, slots=True)
class LevanterPart:
    """A file of one of the arrays that a ledger describes."""
