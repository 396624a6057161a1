"""The daemon's status, laid out for a terminal of 60 columns or more.

All text goes in as Text, so that none is read as markup.
"""

from collections import Counter
from collections.abc import Iterator
from itertools import islice

from rich.console import Group, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from rangefetch.cli.phrases import ago, by_count, counted, hit_ratio
from rangefetch.errors import SHOWN_PATH, printable
from rangefetch.protocol.messages import DaemonStatus
from rangefetch.units import format_duration, format_size

_BAR = 10
_NOTICEABLE = 1.0  # Shorter waits are the usual misses.
_MOST_ROWS = 3


def view(now: DaemonStatus, before: DaemonStatus | None = None, *, brief: bool = False) -> RenderableType:
    """With `before`, an earlier reading, it shows rates. `brief` keeps the tables to a screenful."""
    most = _MOST_ROWS if brief else None
    title = Text.assemble(
        (f"rangefetch {now['version']}", "bold"),
        f"  pid {now['pid']}, up {format_duration(round(now['uptime_seconds']))}",
    )
    parts: list[RenderableType] = [title, _overview(now, before)]
    for heading, rows in (
        ("Waiting", _waits(now)),
        ("Origins", _origins(now)),
        ("Jobs", _jobs(now)),
        ("Latest failed requests", _failures(now)),
    ):
        if entries := list(islice(rows, most)):
            parts += ["", Text(heading, "bold"), *(line for entry in entries for line in _entry(*entry))]
    return Group(*parts)


def _counters(status: DaemonStatus) -> Counter[str]:
    """Bytes since the daemon's start."""
    served = sum(status["served_bytes"].values())
    fetched = sum(origin["received_bytes"] for origin in status["origins"].values())
    return Counter(served=served, hits=served - status["served_bytes"]["origin"], fetched=fetched)


def _text(words: object, style: str = "") -> Text:
    return Text(printable(str(words), SHOWN_PATH), style)


def _bar(done: int, total: int) -> Text:
    filled = min(_BAR * done // total, _BAR) if total > 0 else 0
    return Text.assemble(("#" * filled, "cyan"), ("." * (_BAR - filled), "dim"))


def _overview(now: DaemonStatus, before: DaemonStatus | None) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    cache, waiting, total = now["cache"], now["waiting"], _counters(now)
    grid.add_row("Listen", _text("  ".join([*now["listen"], now["socket"]])))
    if now["offline"]:
        grid.add_row("Offline", _text("only what is cached is served", "yellow"))
    if lock := now["locked"]:
        grid.add_row("Locked", _text(lock))
    if before and (seconds := now["uptime_seconds"] - before["uptime_seconds"]) > 0:
        flow = total - _counters(before)
        served, fetched = format_size(flow["served"] / seconds), format_size(flow["fetched"] / seconds)
        grid.add_row("Now", _text(f"{served}/s served, {hit_ratio(flow)}, {fetched}/s fetched", "green"))
    totals = f"{format_size(total['served'])} served, {hit_ratio(total)}, {format_size(total['fetched'])} fetched"
    grid.add_row("Total", _text(totals))
    readers = _text(counted(now["load"]["connections"], "connection"))
    if waiting["readers"]:
        longest = waiting["longest_seconds"]
        words = f", {waiting['readers']:,} waiting for up to {format_duration(max(longest, 0.1))}"
        readers.append(words, "yellow" if longest > 5 else "")
    grid.add_row("Readers", readers)
    used = f" {format_size(cache['size_bytes'])} of {format_size(cache['capacity_bytes'])}"
    pinned = f", {format_size(cache['pinned_bytes'])} pinned" if cache["pinned_bytes"] else ""
    grid.add_row("Cache", _bar(cache["size_bytes"], cache["capacity_bytes"]).append(used + pinned))
    disks = cache["disks"]
    if len(disks) < 2:
        grid.add_row("Disk", _text(f"{format_size(cache['free_bytes'])} free at {cache['dir']}"))
    for number, disk in enumerate(disks if len(disks) > 1 else ()):
        line = _text(
            f"{disk['folder']}: {format_size(disk['size_bytes'])} cached, {format_size(disk['free_bytes'])} free"
        )
        if disk["state"] != "ok":
            line = _text(f"{disk['folder']}: not caching ({disk['state']}): {disk['reason']}", "bold red")
        grid.add_row("" if number else "Disks", line)
    if cache["state"] != "ok":
        grid.add_row("", _text(f"Not caching ({cache['state']}): {cache['reason']}", "bold red"))
    if now["failed_reads"]:
        grid.add_row("Failed", _text(f"reads: {by_count(now['failed_reads'])}", "bold red"))
    if refusals := now["refusals"]:
        grid.add_row("Refused", _text(by_count(refusals), "yellow"))
    seen = {"corruption": cache["corruptions"], "disk error": cache["errors"]}
    seen["changed object"] = now["objects_changed"]
    if any(seen.values()):
        grid.add_row("Seen", _text(", ".join(counted(n, noun) for noun, n in seen.items() if n), "yellow"))
    return grid


def _entry(first: Text, *details: Text) -> Iterator[RenderableType]:
    for indent, line in ((2, first), *((4, detail) for detail in details)):
        line.overflow = "fold"
        yield Padding(line, (0, 0, 0, indent), expand=False)


def _waits(now: DaemonStatus) -> Iterator[tuple[Text, ...]]:
    for wait in now["waits"]:
        if wait["seconds"] >= _NOTICEABLE:
            left = wait["gives_up_in_seconds"]
            figures = [f"for {format_duration(round(wait['seconds']))}", f"try {wait['tries']:,}"]
            figures += [] if left is None else [f"gives up in {format_duration(round(left))}"]
            first = Text.assemble(_text(wait["reader"], "bold yellow"), " ", ", ".join(figures))
            yield first, _text(wait["url"]), _text(wait["cause"], "dim")


def _origins(now: DaemonStatus) -> Iterator[tuple[Text, ...]]:
    for label, origin in sorted(now["origins"].items(), key=lambda item: (item[1]["up"], -item[1]["requests"])):
        name = _text(label) if origin["up"] else _text(f"{label} (down)", "bold red")
        counts = [counted(origin["requests"], "request")]
        counts += [f"{origin[key]:,} {key}" for key in ("retries", "hedges") if origin[key]]
        requests = _text(", ".join(counts), "dim")
        if failed := sum(origin["failures"].values()):
            requests = Text.assemble(requests, ", ", (f"{failed:,} failed", "yellow"))
        recent = origin["recent_latency_seconds"]
        latency = ", ".join(f"{rank} {seconds * 1000:,.0f} ms" for rank, seconds in recent.items())
        yield (
            Text.assemble(name, f"  {format_size(origin['received_bytes'])}"),
            requests,
            *([_text(f"latency {latency}", "dim")] if latency else []),
        )


def _jobs(now: DaemonStatus) -> Iterator[tuple[Text, ...]]:
    for job in sorted(now["jobs"], key=lambda job: job["state"] != "running"):
        done, total = job["done_bytes"], job["total_bytes"]
        progress = _bar(done, total).append(f" {format_size(done)} of {format_size(total)}")
        if job["failures"]:
            progress.append(f", {job['failures']:,} failed", "red")
        owner = f", by {job['owner']}" if job["owner"] else ""
        yield _text(f"{job['id']} {job['state']}{owner}"), _text(job["name"], "dim"), progress


def _failures(now: DaemonStatus) -> Iterator[tuple[Text, ...]]:
    for failure in now["latest_failures"]:
        reason, detail = _text(failure["reason"], "yellow"), _text(failure["detail"], "dim")
        yield Text.assemble(f"{ago(failure['time'])} ", reason, " ", detail), _text(failure["url"])
