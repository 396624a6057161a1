"""One file under check: what a format reads from, and reports to."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from rangefetch.check.findings import REPLACE, Finding, Severity
from rangefetch.corpus import Shard, Store, locations
from rangefetch.corpus.meter import Meter
from rangefetch.corpus.store import PIECE
from rangefetch.digests import Digest, Digests, Mismatch
from rangefetch.errors import printable
from rangefetch.ranges import PAGE


@dataclass(frozen=True)
class Options:
    dtype: np.dtype[Any] | None = None
    vocab_size: int | None = None
    max_length: int | None = None
    structure_only: bool = False
    """Neither verify digests nor scan with the vocabulary of a config."""
    loader_cache: str | None = None
    """Where a loader keeps its own copies of shards, if not in its default folder."""
    repair: bool = False
    headers_only: bool = False
    """Read only headers. Files that must be read whole stay unchecked."""
    reads_for_checksum: bool = True
    """Whether a file is read through for no other reason than that its store gives a checksum."""

    @property
    def scans_samples(self) -> bool:
        return self.vocab_size is not None or self.max_length is not None


@dataclass(frozen=True)
class Context:
    store: Store
    options: Options
    meter: Meter


class CheckedFile:
    """Bytes that are read in order also feed the digests, so that no file is fetched twice."""

    def __init__(self, shard: Shard, size: int, context: Context, of_store: Sequence[Digest] = ()) -> None:
        self.shard = shard
        self.size = size
        self.context = context
        self.options = context.options
        self.name = (shard.given_name or locations.base_name(shard.location)).lower()
        self.findings: list[Finding] = []
        self.format = "unknown"
        self.tokens = 0
        """How many were compared with the vocabulary."""
        self.sample_count: int | None = None
        self.token_count: int | None = None
        self.checks: list[str] = []
        self.digests = Digests(() if self.options.structure_only else (*shard.digests, *of_store), size)
        self._digested = self._metered = 0
        self._head: bytes | None = None

    @property
    def head(self) -> bytes:
        """The first page."""
        if self._head is None:
            self._head = self.read(0, min(self.size, PAGE))
        return self._head

    def read(self, offset: int, length: int) -> bytes:
        return b"".join(self.stream(offset, length))

    def stream(self, offset: int = 0, length: int | None = None) -> Iterator[bytes]:
        length = self.size - offset if length is None else length
        for piece in self.context.store.stream(self.shard.location, offset, length, verify=False):
            end = offset + len(piece)
            if offset <= self._digested < end:
                self.digests.update(memoryview(piece)[self._digested - offset :])
                self._digested = end
            if end > self._metered:
                start = max(offset, self._metered)
                self.context.meter.advance(end - start, skipped=start - self._metered)
                self._metered = end
            offset = end
            yield piece

    def lazily(self) -> Iterator[bytes]:
        """The file from its start, for a reader that will stop early: little is fetched ahead of it."""
        yield self.head
        offset = len(self.head)
        while offset < self.size:
            yield (piece := self.read(offset, min(offset, PIECE, self.size - offset)))
            offset += len(piece)

    @property
    def is_mostly_read(self) -> bool:
        return 2 * self._digested >= self.size

    def wrong_digest(self) -> Mismatch | None:
        """Reads the rest of the file."""
        for _ in self.stream(self._digested):
            pass
        return self.digests.mismatch()

    def close(self) -> None:
        self._head = None  # The findings outlive the check, and a corpus can have a million files.
        self.digests = Digests(())
        self.context.meter.advance(files=1, skipped=self.size - self._metered)

    def error(self, code: str, place: str, expected: object, found: object, advice: str = REPLACE) -> None:
        self.report(Severity.ERROR, code, place, expected, found, advice)

    def warn(self, code: str, place: str, expected: object, found: object, advice: str) -> None:
        self.report(Severity.WARNING, code, place, expected, found, advice)

    def unchecked(self, expected: str, found: str, advice: str) -> None:
        self.report(Severity.UNCHECKED, "unchecked", "", expected, found, advice)

    def report(self, severity: Severity, code: str, place: str, expected: object, found: object, advice: str) -> None:
        texts = (f"{text:,}" if isinstance(text, int) else str(text) for text in (place, expected, found, advice))
        self.findings.append(Finding(severity, code, self.shard.shown, *(printable(text, 1500) for text in texts)))

    @property
    def failed(self) -> bool:
        return any(finding.severity is Severity.ERROR for finding in self.findings)


class Damaged(Exception):
    """Ends the check of a file that cannot be followed further. Takes the arguments of `CheckedFile.error`."""
