"""What an origin sends, where nothing is wrong with it."""

import contextlib
from dataclasses import replace
from functools import partial

from benchmarks import loops, peers
from benchmarks.distant import Gauges, Link, distant_origin
from benchmarks.processes import together
from benchmarks.shards import MiB, scaled, written
from benchmarks.trials import interleave
from tests.support.daemon import Daemon

SETUPS = {
    "one node, 2.5 MB/s in all": (Link(latency=0.030, total_rate=2_500_000), 1, 48 * MiB),
    "three nodes and a parent, 25 MB/s in all": (Link(latency=0.030, total_rate=25_000_000), 3, 256 * MiB),
    "three nodes and a parent, loopback": (Link(latency=0), 3, 256 * MiB),
}
"""The link, the number of nodes, and the size of the shard that each reads."""


def _sent(link, nodes, size, _):
    link = replace(link, gauges=Gauges())
    with written(1, size) as shards, distant_origin(shards, link) as base, contextlib.ExitStack() as stack:
        flags = ("--parent", stack.enter_context(Daemon()).base) if nodes > 1 else ()
        running = [stack.enter_context(peers.ours(base, shards.names, flags)) for _ in range(nodes)]
        together(loops.whole, *[(peer.open_stream, peer.urls, shards, False) for peer in running])
        return link.gauges.sent.value / (size + MiB)  # The primer is fetched whole too.


def origin_bytes(scale):
    trials = {name: partial(_sent, link, nodes, scaled(size, scale)) for name, (link, nodes, size) in SETUPS.items()}
    return interleave(trials, 3)
