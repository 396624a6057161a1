"""The reply to GET /-/status. Only the socket serves it, so it may name URLs, which are redacted."""

import os
import time
from typing import Any

from rangefetch import release
from rangefetch.engine.engine import Engine
from rangefetch.stats import Stats

_STARTED = time.monotonic()


def status(engine: Engine, listen: list[str], load: dict[str, int]) -> dict[str, Any]:
    stats, health, ledger = engine.stats, engine.cache.health, engine.cache.ledger
    down = origins_down(engine)
    return {
        "version": release.VERSION,
        "pid": os.getpid(),
        "uptime_seconds": round(time.monotonic() - _STARTED, 3),
        "socket": engine.settings.socket,
        "listen": listen,
        "load": load,
        "cache": {
            "dir": str(engine.settings.cache_dir),
            "state": health.state,
            "reason": health.reason,
            "size_bytes": ledger.allocated,
            "pinned_bytes": ledger.held_bytes,
            "capacity_bytes": health.capacity,
            "max_bytes": health.max_size,
            "free_bytes": health.free,
            "min_free_bytes": health.floor,
            "evicted_bytes": stats.evicted,
            "corruptions": stats.corruptions,
            "errors": stats.disk_errors,
        },
        "served_bytes": served_bytes(stats),
        "failed_reads": dict(stats.failed_reads),
        "objects_changed": stats.changed,
        "waiting": {"readers": len(stats.waiting), "longest_seconds": round(longest_wait(stats), 3)},
        "origins": {
            label: {
                "up": label not in down,
                "requests": counts.requests,
                "received_bytes": counts.received,
                "retries": counts.retries,
                "hedges": counts.hedges,
                "failures": dict(counts.failures),
                "mean_latency_seconds": round(counts.latency.sum / max(sum(counts.latency.counts), 1), 6),
            }
            for label, counts in stats.origins.items()
        },
        "latest_failures": [failure._asdict() for failure in reversed(stats.latest_failures)],
        "jobs": engine.jobs.summaries(),
    }


def served_bytes(stats: Stats) -> dict[str, int]:
    return {"cache": stats.from_cache, "direct": stats.direct, "origin": stats.from_origin}


def longest_wait(stats: Stats) -> float:
    return time.monotonic() - min(stats.waiting.values()) if stats.waiting else 0.0


def origins_down(engine: Engine) -> set[str]:
    """The labels of origins whose latest requests all failed."""
    gates, parent = engine.origins.links.gates.values(), engine.origins.parent
    down = {gate.label for gate in gates if gate.down}
    if parent is not None and parent.down:
        down.add(parent.label)
    return {label if label in engine.stats.origins else "other" for label in down}
