"""What the daemon did while a command ran, added up over the daemon's restarts."""

from collections import Counter

from rangefetch.cli.progress import counted
from rangefetch.cli.status_view import Flow, by_count
from rangefetch.protocol.messages import DaemonStatus
from rangefetch.units import format_size


def _counts(status: DaemonStatus) -> Counter[tuple[str, str]]:
    flow = Flow.of(status)
    counts = Counter({("read", error): count for error, count in status["failed_reads"].items()})
    counts.update({("bytes", name): count for name, count in vars(flow).items()})
    counts["cache", "corruptions"] = status["cache"]["corruptions"]
    counts["origin", "changed"] = status["objects_changed"]
    for origin in status["origins"].values():
        counts.update({("request", reason): count for reason, count in origin["failures"].items()})
    return counts


class Tally:
    def __init__(self, first: DaemonStatus) -> None:
        self._last = first
        self._total: Counter[tuple[str, str]] = Counter()
        self._restarts = 0

    def add(self, status: DaemonStatus) -> None:
        restarted = status["pid"] != self._last["pid"] or status["uptime_seconds"] < self._last["uptime_seconds"]
        self._total += _counts(status) - (Counter() if restarted else _counts(self._last))
        self._restarts += restarted
        self._last = status

    @property
    def running_jobs(self) -> int:
        return sum(job["phase"] in ("sizing", "fetching") for job in self._last["jobs"])

    def _group(self, group: str) -> dict[str, int]:
        return {name: count for (kind, name), count in self._total.items() if kind == group}

    def lines(self) -> list[str]:
        flow = Flow(*(self._total["bytes", name] for name in ("served", "hits", "fetched")))
        lines = [f"served {format_size(flow.served)} ({flow.hit_ratio}), fetched {format_size(flow.fetched)}"]
        failed, requests = self._group("read"), self._group("request")
        events = [
            counted(count, noun) + detail
            for count, noun, detail in (
                (sum(requests.values()), "failed request", f" ({by_count(requests)})"),
                (self._total["cache", "corruptions"], "cache corruption", ""),
                (self._restarts, "daemon restart", ""),
            )
            if count
        ]
        if events:
            lines.append(f"{'met' if failed else 'survived'} {', '.join(events)}")
        if changed := self._total["origin", "changed"]:
            lines.append(f"{counted(changed, 'object')} changed at the origin")
        if failed:
            lines.append(f"{counted(sum(failed.values()), 'read')} ended in an error ({by_count(failed)})")
        return lines
