"""What the cache knows about one version of an object."""

import json
from dataclasses import dataclass
from typing import Any

from rangefetch.protocol import segment

KEY_LENGTH = 24


@dataclass(frozen=True, slots=True)
class Record:
    version_id: str
    """The object's key, then the version's fingerprint: 40 hex digits."""
    size: int
    url: str
    """Without userinfo and query."""
    facts: str
    """What the origin side needs to recognise the version again. Opaque here."""
    checked: float = 0.0
    """When the origin last confirmed it, by the wall clock."""
    chosen: float = 0.0
    """When it was last made the current version without that. Only a header has this."""

    @property
    def key(self) -> str:
        return self.version_id[:KEY_LENGTH]

    def encode(self) -> bytes:
        chosen = [self.chosen] if self.chosen else []
        return json.dumps([self.version_id, self.size, self.url, self.facts, self.checked, *chosen]).encode()

    def header(self) -> bytes:
        """The start of each of its segment files. Its times tell which of an object's versions is the latest."""
        for url, facts in ((self.url, self.facts), (self.url[:200], self.facts), ("", "")):
            encoded = Record(self.version_id, self.size, url, facts, self.checked, self.chosen).encode()
            if len(encoded) <= segment.MAX_RECORD:
                break
        return segment.header(encoded)

    @classmethod
    def decode(cls, encoded: bytes | None) -> "Record | None":
        try:
            fields: Any = json.loads(encoded or b"")
            return cls(*fields)
        except (ValueError, TypeError):
            return None
