"""What jobs and plans work with."""

from typing import NamedTuple

from rangefetch.cache.cache import Cache
from rangefetch.clock import Clock
from rangefetch.engine.fill import CACHE_TIMEOUT
from rangefetch.engine.reads import Reads
from rangefetch.engine.verifier import Verifier
from rangefetch.engine.versions import Versions
from rangefetch.origin.resolver import TargetResolver
from rangefetch.shards.siblings import Siblings
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks


class PrefetchContext(NamedTuple):
    cache: Cache
    versions: Versions
    reads: Reads
    verifier: Verifier
    resolver: TargetResolver
    clock: Clock
    stats: Stats
    tasks: Tasks
    deadline: float
    siblings: Siblings

    @property
    def cache_wait(self) -> float:
        """How long a job waits for a disk that is failing or full."""
        return min(self.deadline, CACHE_TIMEOUT)
