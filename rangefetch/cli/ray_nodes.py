"""`prefetch --ray`: the same command on every node of a Ray cluster, with one progress bar and one report."""

import collections
import contextlib
import json
import logging
import os
import socket
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import click

from rangefetch.cli.progress import Progress, counted
from rangefetch.cli.ray_task import Report, Task
from rangefetch.errors import Invalid, Unavailable, printable
from rangefetch.units import format_size

_JSON_FORMAT = 1
_POLL = 0.5


@dataclass(slots=True)
class _Node:
    name: str
    task: Any
    report: Report


def prefetch_everywhere(address: str, *, shared: bool, as_json: bool) -> None:
    """Exits with 1 if any node failed, after all the others have finished."""
    arguments = sys.argv[sys.argv.index("prefetch") + 1 :]
    listed = sys.stdin.buffer.read() if "-" in arguments else b""
    with _cluster(address.strip()) as ray:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        nodes, members = [], _members(ray)
        remote = ray.remote(num_cpus=0)(Task)  # It must start even where training holds every CPU.
        for number, (name, identity) in enumerate(members):
            own = node_arguments(arguments, f"{number}/{len(members)}" if shared else None)
            there = remote.options(scheduling_strategy=NodeAffinitySchedulingStrategy(identity, soft=False))
            nodes.append(_Node(name, there.remote(own, os.getcwd(), listed), Report()))
        _follow(ray, nodes)
    _conclude(nodes, as_json)


def node_arguments(arguments: Sequence[str], share: str | None) -> list[str]:
    """This command's arguments without --ray, and with the node's own share."""
    kept, words = ["--json", *(["--share", share] if share else [])], iter(arguments)
    for word in words:
        if word == "--":
            kept += [word, *words]
        elif word in ("--ray", "--share"):
            next(words)
        elif word != "--json" and not word.startswith(("--ray=", "--share=")):
            kept.append(word)
    return kept


@contextlib.contextmanager
def _cluster(address: str) -> Iterator[Any]:
    shown = printable(address)
    host, _, port = address.removeprefix("ray://").rpartition(":")
    # Anything else, such as "local", would have Ray start a cluster of its own.
    if address != "auto" and not (host and port.isdecimal() and int(port[:6]) < 65536 and "/" not in host):
        raise Invalid(f"--ray is '{shown}'; expected the head's HOST:PORT, or auto")
    try:
        import ray
    except ImportError:
        raise Invalid("--ray needs Ray: pip install ray, with the cluster's version") from None
    try:
        if address != "auto":  # Ray itself keeps trying for minutes.
            socket.create_connection((host.strip("[]"), int(port)), 10).close()
        ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
    except (OSError, RuntimeError, ValueError, ImportError) as error:
        raise Unavailable(f"cannot join the Ray cluster at {shown}: {printable(str(error), 600)}") from None
    try:
        yield ray
    finally:
        ray.shutdown()


def _members(ray: Any) -> list[tuple[str, str]]:
    """Each live node's name and id, in an order that gives it the same share next time."""
    found = sorted((node["NodeManagerAddress"], node["NodeID"]) for node in ray.nodes() if node["Alive"])
    sharing = collections.Counter(host for host, _ in found)
    return [(host if sharing[host] == 1 else f"{host}/{identity[:8]}", identity) for host, identity in found]


def _follow(ray: Any, nodes: list[_Node]) -> None:
    asked = {node.task.report.remote(): node for node in nodes}
    with Progress(f"prefetch on {counted(len(nodes), 'node')}") as progress:
        try:
            while asked:
                time.sleep(_POLL)
                for answer in ray.wait(list(asked), num_returns=len(asked), timeout=0)[0]:
                    node = asked.pop(answer)
                    try:
                        node.report = ray.get(answer)
                    except ray.exceptions.RayError as error:
                        why = " ".join(str(error).strip().splitlines()[-2:])
                        node.report = Report(status=1, errors=(f"Ray could not run it there: {why}",))
                    if node.report.status is None:
                        asked[node.task.report.remote()] = node
                progress.update(sum(n.report.done for n in nodes), sum(n.report.total for n in nodes))
        except KeyboardInterrupt:
            stops = [node.task.interrupt.remote() for node in asked.values()]
            ray.wait(stops, num_returns=len(stops), timeout=15)
            raise


def _conclude(nodes: list[_Node], as_json: bool) -> None:
    failed = [node for node in nodes if node.report.status]
    alike = collections.defaultdict(list)
    for node in failed:
        for line in node.report.errors or [f"it ended with status {node.report.status}"]:
            alike[line].append(node.name)
    for line, names in alike.items():
        others = f" and {counted(len(names) - 1, 'other')}" if len(names) > 1 else ""
        click.echo(printable(f"{names[0]}{others}: {line}", 4000), err=True)
    if as_json:
        entries = [
            {"node": n.name, "status": n.report.status, "result": n.report.result, "errors": n.report.errors}
            for n in nodes
        ]
        click.echo(json.dumps({"format": _JSON_FORMAT, "ok": not failed, "nodes": entries}, indent=2))
    else:
        done, total = sum(node.report.done for node in nodes), sum(node.report.total for node in nodes)
        click.echo(
            f"{len(nodes) - len(failed):,} of {counted(len(nodes), 'node')} succeeded; "
            f"{format_size(done)} of {format_size(total)} is cached."
        )
    if failed:
        raise SystemExit(2 if all(node.report.status == 2 for node in nodes) else 1)
