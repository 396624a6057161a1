"""The reply to GET /-/status. Only the socket serves it, so it may name URLs, which are redacted."""

import os
from collections.abc import Callable
from dataclasses import dataclass

from rangefetch import protocol, release
from rangefetch.cache.cache import Cache
from rangefetch.clock import Clock
from rangefetch.config import Settings
from rangefetch.origin.origins import Origins
from rangefetch.prefetch.jobs import Jobs
from rangefetch.protocol.messages import DaemonStatus
from rangefetch.server.call import Call
from rangefetch.server.waits import WaitReports
from rangefetch.stats import Stats


@dataclass
class Status:
    _settings: Settings
    _cache: Cache
    _origins: Origins
    _jobs: Jobs
    _clock: Clock
    _stats: Stats
    _waits: WaitReports
    _listen: list[str]
    _lock_digest: str | None
    load: Callable[[], dict[str, int]]

    def __post_init__(self) -> None:
        self._started = self._clock.now()

    async def serve(self, call: Call) -> DaemonStatus:
        waits = await self._waits.oldest()
        stats, usage, down = self._stats, self._cache.usage(), self.origins_down()
        return {
            "version": release.VERSION,
            "protocol": protocol.NUMBER,
            "pid": os.getpid(),
            "uid": os.geteuid(),
            "uptime_seconds": round(self._clock.now() - self._started, 3),
            "socket": self._settings.socket,
            "offline": self._settings.offline,
            "locked": str(self._settings.locked) if self._settings.locked else None,
            "lock_digest": self._lock_digest,
            "listen": [run.url, *self._listen] if (run := call.listener.run) and run.url else self._listen,
            "load": self.load(),
            "cache": {
                "dir": str(self._settings.cache_dirs[0]),
                "state": self._cache.state,
                "reason": self._cache.reason,
                "size_bytes": usage.size,
                "pinned_bytes": usage.held,
                "capacity_bytes": self._cache.capacity,
                "max_bytes": usage.max_size,
                "free_bytes": usage.free,
                "min_free_bytes": usage.floor,
                "evicted_bytes": stats.evicted,
                "corruptions": stats.corruptions,
                "errors": stats.disk_errors,
            },
            "served_bytes": self.served_bytes(),
            "failed_reads": dict(stats.failed_reads),
            "objects_changed": stats.changed,
            "waiting": {"readers": len(stats.waits.of_readers), "longest_seconds": round(self.longest_wait(), 3)},
            "waits": waits,
            "refusals": dict(stats.refusals),
            "origins": {
                label: {
                    "up": label not in down,
                    "requests": counts.requests,
                    "received_bytes": counts.received,
                    "retries": counts.retries,
                    "hedges": counts.hedges,
                    "failures": dict(counts.failures),
                    "recent_latency_seconds": counts.percentiles(),
                }
                for label, counts in stats.origins.items()
            },
            "latest_failures": list(reversed(stats.latest_failures)),
            "jobs": self._jobs.summaries(),
        }

    def served_bytes(self) -> dict[str, int]:
        return {str(source): count for source, count in self._stats.served.items()}

    def longest_wait(self) -> float:
        return max((self._clock.now() - wait.since for wait in self._stats.waits.of_readers), default=0.0)

    def waits_by_origin(self) -> tuple[dict[str, float], dict[str, float]]:
        return self._stats.waits.by_origin(self._clock.now())

    def origins_down(self) -> set[str]:
        return {label if label in self._stats.origins else "other" for label in self._origins.registry.down()}
