"""How a format is recognised and lists its files. A document is a file that names other files."""

import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from rangefetch.corpus.builder import CorpusBuilder
from rangefetch.corpus.first_page import FirstPage
from rangefetch.corpus.locations import base_name
from rangefetch.corpus.shards import Shard
from rangefetch.corpus.store import Store
from rangefetch.errors import Invalid


class Claim(enum.IntEnum):
    """Why a format takes a file for its own. The strongest claim wins, and of equals the first in the table."""

    NONE = 0
    GUESS = 1
    NAME = 2
    CONTENT = 3
    CERTAIN = 4


@dataclass(frozen=True)
class Document:
    location: str
    """Empty for a stream, whose relative names start in the current folder."""
    text: str
    store: Store
    options: Mapping[str, str | None]
    """The keyword arguments of `read_corpus`."""
    builder: CorpusBuilder
    add_entry: Callable[[str], None]
    """Adds a location that may itself be a glob, a folder or an index."""
    json: dict[str, Any] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return base_name(self.location).removesuffix(".gz")

    def add_as_index(self, shards: Sequence[Shard], facts: object = None) -> None:
        """An index with `facts` is itself checked, and may list nothing."""
        if not shards and facts is None:
            raise Invalid("the index lists no shards")
        if self.location:
            self.builder.add_index(Shard(self.location, facts=facts))
        self.builder.add(shards)


@dataclass(frozen=True, kw_only=True)
class DocumentFormat:
    read: Callable[[Document], None] = lambda document: None
    """Adds the document's files to the corpus, or raises Invalid."""
    recognise: Callable[[FirstPage], Claim] = lambda page: Claim.NONE
    recognise_json: Callable[[dict[str, Any], str], bool] | None = None
    """Takes a parsed object and its file's name."""
    json_keys: str = ""
    """A pattern. JSON with a match in its first page is parsed whatever its size, and must be valid."""
    index_name: str = ""
    """The index's name in a folder. The format's JSON is then an index, and not a list."""
    index_key: str = ""
    """What to say is missing from a file of that name that no format recognises."""
