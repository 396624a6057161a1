"""Running `rangefetch prefetch` on every node of a Ray cluster."""

import collections
import contextlib
import logging
import os
import socket
import time
from collections.abc import Generator, Iterator, Sequence
from typing import Any

from rangefetch.cluster.ray_task import NodeReport, NodeTask
from rangefetch.errors import Invalid, Unavailable, printable

_POLL = 0.5


def run_on_nodes(
    address: str, arguments: Sequence[str], standard_input: bytes, shared: bool
) -> Generator[dict[str, NodeReport], None, None]:
    """Yields each node's latest report, by name, until all have ended. Closing it sooner interrupts them."""
    with _cluster(address) as ray:
        from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

        tasks, members = {}, _members(ray)
        remote = ray.remote(num_cpus=0)(NodeTask)  # It must start even where training holds every CPU.
        for number, (name, identity) in enumerate(members):
            own = node_arguments(arguments, f"{number}/{len(members)}" if shared else None)
            there = remote.options(scheduling_strategy=NodeAffinitySchedulingStrategy(identity, soft=False))
            tasks[name] = there.remote(own, os.getcwd(), standard_input)
        reports = dict.fromkeys(tasks, NodeReport())
        asked = {task.report.remote(): name for name, task in tasks.items()}
        try:
            yield reports
            while asked:
                time.sleep(_POLL)
                for answer in ray.wait(list(asked), num_returns=len(asked), timeout=0)[0]:
                    name = asked.pop(answer)
                    try:
                        reports[name] = ray.get(answer)
                    except ray.exceptions.RayError as error:
                        why = " ".join(str(error).strip().splitlines()[-2:])
                        reports[name] = NodeReport(status=1, errors=(f"Ray could not run it there: {why}",))
                    if reports[name].status is None:
                        asked[tasks[name].report.remote()] = name
                yield reports
        finally:
            if stops := [tasks[name].interrupt.remote() for name in asked.values()]:
                ray.wait(stops, num_returns=len(stops), timeout=15)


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
