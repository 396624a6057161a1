"""What every part of the engine works with."""

from collections.abc import Callable
from dataclasses import dataclass

from rangefetch.cache.cache import Cache
from rangefetch.clock import Clock
from rangefetch.engine.state import Timing
from rangefetch.origin.origins import Origins
from rangefetch.shards.siblings import Siblings
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks


@dataclass(frozen=True, slots=True)
class EngineContext:
    origins: Origins
    cache: Cache
    clock: Clock
    stats: Stats
    tasks: Tasks
    timing: Timing
    siblings: Siblings
    spare_memory: Callable[[], float]
    """How many more bytes this process may take."""
