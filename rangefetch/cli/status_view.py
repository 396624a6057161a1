"""The daemon's status, laid out for a terminal. All text goes in as Text, so that none is read as markup."""

from rich.console import Group, RenderableType
from rich.table import Table
from rich.text import Text

from rangefetch.cli.phrases import ago, by_count, counted, hit_ratio
from rangefetch.errors import printable
from rangefetch.protocol.messages import DaemonStatus
from rangefetch.supervisor.totals import counters
from rangefetch.units import format_duration, format_size

_BAR = 20
_MOST_ROWS = 6


def view(now: DaemonStatus, before: DaemonStatus | None = None, *, brief: bool = False) -> RenderableType:
    """With `before`, an earlier reading, it shows rates. `brief` keeps the tables to a screenful."""
    most = _MOST_ROWS if brief else None
    title = Text.assemble(
        (f"rangefetch {now['version']}", "bold"),
        f"  pid {now['pid']}, up {format_duration(round(now['uptime_seconds']))}",
    )
    parts: list[RenderableType] = [title, _overview(now, before)]
    for table in (_origins(now, most), _jobs(now, most), _failures(now, most)):
        if table.row_count:
            parts += ["", table]
    return Group(*parts)


def _text(words: object, style: str = "") -> Text:
    return Text(printable(str(words), 1200), style)


def _bar(done: int, total: int) -> Text:
    filled = min(_BAR * done // total, _BAR) if total > 0 else 0
    return Text.assemble(("#" * filled, "cyan"), ("." * (_BAR - filled), "dim"))


def _overview(now: DaemonStatus, before: DaemonStatus | None) -> Table:
    grid = Table.grid(padding=(0, 2))
    grid.add_column(style="bold", no_wrap=True)
    grid.add_column(overflow="fold")
    cache, waiting, total = now["cache"], now["waiting"], counters(now)
    grid.add_row("Listen", _text("  ".join([*now["listen"], now["socket"]])))
    if before and (seconds := now["uptime_seconds"] - before["uptime_seconds"]) > 0:
        flow = total - counters(before)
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
    grid.add_row("Disk", _text(f"{format_size(cache['free_bytes'])} free at {cache['dir']}"))
    if cache["state"] != "ok":
        grid.add_row("", _text(f"Not caching ({cache['state']}): {cache['reason']}", "bold red"))
    if now["failed_reads"]:
        grid.add_row("Failed", _text(f"reads: {by_count(now['failed_reads'])}", "bold red"))
    seen = {"corruption": cache["corruptions"], "disk error": cache["errors"]}
    seen["changed object"] = now["objects_changed"]
    if any(seen.values()):
        grid.add_row("Seen", _text(", ".join(counted(n, noun) for noun, n in seen.items() if n), "yellow"))
    return grid


def _table(*headers: str, numbers: tuple[str, ...] = ()) -> Table:
    table = Table(box=None, pad_edge=False, header_style="bold")
    for header in headers:
        is_number = header in numbers
        table.add_column(header, justify="right" if is_number else "left", overflow="fold", no_wrap=is_number)
    return table


def _origins(now: DaemonStatus, most: int | None) -> Table:
    numbers = ("Fetched", "Latency", "Requests", "Retries", "Hedges")
    table = _table("Origin", *numbers, "Failed", numbers=(*numbers, "Failed"))
    ranked = sorted(now["origins"].items(), key=lambda item: (item[1]["up"], -item[1]["requests"]))
    for label, origin in ranked[:most]:
        failed = sum(origin["failures"].values())
        table.add_row(
            _text(label) if origin["up"] else _text(f"{label} (down)", "bold red"),
            format_size(origin["received_bytes"]),
            f"{origin['mean_latency_seconds'] * 1000:,.0f} ms" if origin["mean_latency_seconds"] else "-",
            *(f"{count:,}" for count in (origin["requests"], origin["retries"], origin["hedges"])),
            Text(f"{failed:,}", "yellow" if failed else ""),
        )
    return table


def _jobs(now: DaemonStatus, most: int | None) -> Table:
    table = _table("Job", "State", "Progress", "Failed", numbers=("Failed",))
    for column in table.columns[1:]:
        column.no_wrap = True
    for job in sorted(now["jobs"], key=lambda job: job["state"] != "running")[: most and most // 2]:
        done, total = job["done_bytes"], job["total_bytes"]
        name = _text(f"{job['id']} {job['name']}")
        name.no_wrap, name.overflow = True, "ellipsis"
        table.add_row(
            name,
            _text(job["state"]),
            _bar(done, total).append(f" {format_size(done)} of {format_size(total)}"),
            Text(f"{job['failures']:,}", "red" if job["failures"] else ""),
        )
    return table


def _failures(now: DaemonStatus, most: int | None) -> Table:
    table = _table("When", "Reason", "Latest failed requests", numbers=("When",))
    table.columns[1].no_wrap = True
    for failure in now["latest_failures"][:most]:
        table.add_row(
            ago(failure["time"]),
            _text(failure["reason"], "yellow"),
            Text.assemble(_text(failure["url"]), " ", _text(failure["detail"], "dim")),
        )
    return table
