"""What the daemon did while a command ran, added up over the daemon's restarts."""

from collections import Counter

from rangefetch.protocol.messages import DaemonStatus


def counters(status: DaemonStatus) -> Counter[str]:
    """Bytes and events since the daemon's start."""
    served = sum(status["served_bytes"].values())
    return Counter(
        served=served,
        hits=served - status["served_bytes"]["origin"],
        fetched=sum(origin["received_bytes"] for origin in status["origins"].values()),
        corruptions=status["cache"]["corruptions"],
        changed=status["objects_changed"],
    )


def _failed_requests(status: DaemonStatus) -> Counter[str]:
    return sum((Counter(origin["failures"]) for origin in status["origins"].values()), Counter())


class RunTotals:
    def __init__(self, first: DaemonStatus) -> None:
        self.last = first
        self.counts: Counter[str] = Counter()
        self.failed_requests: Counter[str] = Counter()
        self.failed_reads: Counter[str] = Counter()

    def add(self, now: DaemonStatus) -> None:
        before, self.last = self.last, now
        self.counts += counters(now)
        self.failed_requests += _failed_requests(now)
        self.failed_reads += Counter(now["failed_reads"])
        if now["pid"] != before["pid"] or now["uptime_seconds"] < before["uptime_seconds"]:
            self.counts["restarts"] += 1
        else:
            self.counts -= counters(before)
            self.failed_requests -= _failed_requests(before)
            self.failed_reads -= Counter(before["failed_reads"])
