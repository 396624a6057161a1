"""The reply to GET /-/status. Only the socket serves it, so it may name URLs, which are redacted."""

import os
from dataclasses import dataclass

from rangefetch import protocol, release
from rangefetch.cache.cache import Cache
from rangefetch.clock import Clock
from rangefetch.config import Settings
from rangefetch.prefetch.jobs import Jobs
from rangefetch.protocol.messages import DaemonStatus
from rangefetch.server.call import Call
from rangefetch.server.figures import FigureSource
from rangefetch.server.waits import WaitReports


@dataclass
class Status:
    _settings: Settings
    _cache: Cache
    _jobs: Jobs
    _clock: Clock
    _figures: FigureSource
    _waits: WaitReports
    _listen: list[str]
    _lock_digest: str | None

    def __post_init__(self) -> None:
        self._started = self._clock.now()

    async def serve(self, call: Call) -> DaemonStatus:
        waits, figures = await self._waits.oldest(), await self._figures.of_all()
        stats, usage, down = figures.stats, self._cache.usage(), figures.down
        longest = max(figures.oldest_waits.values(), default=0.0)
        return {
            "version": release.VERSION,
            "protocol": protocol.NUMBER,
            "pid": os.getpid(),
            "workers": self._figures.ready_shards(),
            "uid": os.geteuid(),
            "uptime_seconds": round(self._clock.now() - self._started, 3),
            "socket": self._settings.socket,
            "offline": self._settings.offline,
            "locked": str(self._settings.locked) if self._settings.locked else None,
            "lock_digest": self._lock_digest,
            "listen": [run.url, *self._listen] if (run := call.listener.run) and run.url else self._listen,
            "load": dict(figures.load),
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
                "disks": [
                    {
                        "folder": one.folder,
                        "state": one.state,
                        "reason": one.reason,
                        "size_bytes": one.size,
                        "free_bytes": one.free,
                        "min_free_bytes": one.floor,
                    }
                    for one in figures.disks
                ],
            },
            "served_bytes": {str(source): count for source, count in stats.served.items()},
            "failed_reads": dict(stats.failed_reads),
            "objects_changed": stats.changed,
            "waiting": {"readers": figures.readers_waiting, "longest_seconds": round(longest, 3)},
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
