"""The reference for a scenario: what each object has been, which faults were in force, and what readers may see."""

import math
from dataclasses import dataclass, field

from tests.support.content import Virtual

RECOVERY = 8.0
"""How long after the end of a fault a read may still be held up by it."""


class Violation(AssertionError):
    """An invariant does not hold."""


def require(holds, message):
    if not holds:
        raise Violation(message)


@dataclass
class Episode:
    """A fault, and when it was in force."""

    name: str
    start: float
    end: float = math.inf
    refuses: bool = False
    """Whether it rightly fails the first read of an object."""
    believed_after: float = math.inf
    """How long it must last to be taken for the truth about a known object."""


class Timeline(list):
    def between(self, start, end):
        return [episode for episode in self if episode.start <= end and episode.end + RECOVERY >= start]

    def longest_run(self, start, end):
        """The longest time in this span for which one episode followed another with no time to recover."""
        longest, first, last = 0.0, -math.inf, -math.inf
        for episode in sorted(self.between(start, end), key=lambda episode: episode.start):
            first = max(episode.start, start) if episode.start > last else first
            last = max(last, episode.end + RECOVERY)
            longest = max(longest, min(last, end) - first)
        return longest

    def misled(self, start, end):
        """Whether an origin kept up a falsehood for long enough to be believed."""
        return any(min(one.end, end) - one.start >= one.believed_after for one in self.between(start, end))

    def changed_etags(self, by):
        """How often an origin has kept up false ETags for long enough to be believed."""
        relabelled = (one for one in self if one.name.endswith("another ETag"))
        return sum(min(one.end, by) - one.start >= one.believed_after for one in relabelled)


@dataclass(eq=False)
class History:
    """An object."""

    key: str
    url: str
    versions: list
    removed: list = field(default_factory=list)
    """The episodes in which it did not exist."""
    changed_at: float = -math.inf
    named: dict = field(default_factory=dict)
    """By ETag, the versions that all the replies with it fit."""
    first_seen: dict = field(default_factory=dict)
    """By ETag, when a reader first got it."""

    @property
    def current(self):
        return self.versions[-1]

    def replace(self, size, now):
        self.versions.append(Virtual(self.key, size, len(self.versions)))
        self.changed_at = now

    def saw(self, etag, size, offset, data, now):
        def fits(version):
            return size == len(version) and version[offset : offset + len(data)] == data

        what = f"{self.url}: {len(data)} bytes at {offset} of {size}"
        require(any(map(fits, self.versions)), f"wrong bytes: {what}")
        self.first_seen.setdefault(etag, now)
        self.named[etag] = list(filter(fits, self.named.get(etag, self.versions)))
        require(self.named[etag], f"mixed versions: {what}")

    def is_outdated(self, etag):
        return any(version is not self.current for version in self.named.get(etag, self.versions))

    def was_mislabelled(self, etag, outages):
        """Whether this is the current version's first name, and the origin gave false ETags while it was new."""
        first = next((name for name, versions in self.named.items() if self.current in versions), None)
        episodes = outages.between(self.changed_at, self.first_seen[etag]) if etag and etag == first else ()
        return any(episode.name.endswith("another ETag") for episode in episodes)

    def was_removed(self, since=-math.inf):
        return any(episode.end + RECOVERY >= since for episode in self.removed)

    def was_removed_for(self, seconds, by):
        return any(min(episode.end, by) - episode.start >= seconds for episode in self.removed)

    def has_vanished(self, since):
        """An object that has become empty is doubted for as long as a removed one."""
        return self.was_removed(since) or not all(map(len, self.versions[1:]))
