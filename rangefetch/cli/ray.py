"""`prefetch --ray`: one progress bar and one report for all the nodes."""

import collections
import contextlib
import json
import sys

import click

from rangefetch.cli.phrases import counted
from rangefetch.cli.progress import Progress
from rangefetch.cluster.ray_nodes import run_on_nodes
from rangefetch.errors import printable
from rangefetch.units import format_size

_JSON_FORMAT = 1


def prefetch_everywhere(address: str, *, shared: bool, as_json: bool) -> None:
    """Exits with 1 if any node failed, after all the others have finished."""
    arguments = sys.argv[sys.argv.index("prefetch") + 1 :]
    listed = sys.stdin.buffer.read() if "-" in arguments else b""
    with contextlib.closing(run_on_nodes(address.strip(), arguments, listed, shared)) as rounds:
        nodes = counted(len(next(rounds)), "node")
        with Progress(f"prefetch on {nodes}") as progress:
            for reports in rounds:
                done, total = sum(one.done for one in reports.values()), sum(one.total for one in reports.values())
                progress.update(done, total)
    failed = {name: report for name, report in reports.items() if report.status}
    alike = collections.defaultdict(list)
    for name, report in failed.items():
        for line in report.errors or [f"it ended with status {report.status}"]:
            alike[line].append(name)
    for line, names in alike.items():
        others = f" and {counted(len(names) - 1, 'other')}" if len(names) > 1 else ""
        click.echo(printable(f"{names[0]}{others}: {line}", 4000), err=True)
    if as_json:
        entries = [{"node": n, "status": r.status, "result": r.result, "errors": r.errors} for n, r in reports.items()]
        click.echo(json.dumps({"format": _JSON_FORMAT, "ok": not failed, "nodes": entries}, indent=2))
    else:
        cached = f"{format_size(done)} of {format_size(total)} is cached."
        click.echo(f"{len(reports) - len(failed):,} of {nodes} succeeded; {cached}")
    if failed:
        raise SystemExit(2 if all(report.status == 2 for report in reports.values()) else 1)
