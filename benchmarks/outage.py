"""Cached reads while the origin has gone silent."""

import time
from functools import partial

from benchmarks import loops, peers, readers
from benchmarks.distant import Gauges, Link, distant_origin
from benchmarks.peers import OTHER, OURS
from benchmarks.processes import together
from benchmarks.shards import SMALL, Failed, MiB, scaled, written
from benchmarks.trials import interleave

PAIRS = tuple((f"rangefetch, {way}, silent", f"rangefetch, {way}, answering") for way in ("Client", "HTTP"))


def _rate(shards, seconds, by_client, silent, number, checkout=None):
    """The origin falls silent just before the clock starts, so the first wait for it is counted."""
    link = Link(latency=0.001, gauges=Gauges())
    with (
        distant_origin(shards, link) as base,
        peers.ours(base, shards.names, ("--revalidate", "1s"), checkout) as peer,
    ):
        together(loops.whole, (peer.open_stream, peer.urls, shards, False))
        time.sleep(1)
        sent, opener = link.gauges.sent.value, peer.opener if by_client else partial(readers.keep_alive, peer.urls)
        link.gauges.silent.value = silent
        rate = together(loops.from_the_start, (opener, shards, SMALL, number, seconds))[0]
        if silent and link.gauges.sent.value != sent:
            raise Failed("the origin was not silent")
        return rate


def cached_reads(scale, other=None):
    with written(4, scaled(8 * MiB, scale)) as shards:
        if other:
            trials = {
                pair[0].replace(OURS, name): partial(
                    _rate, shards, 4 * scale, pair is PAIRS[0], True, checkout=checkout
                )
                for pair in PAIRS
                for name, checkout in ((OURS, None), (OTHER, other))
            }
            return interleave(trials, 4)
        trials = {
            name: partial(_rate, shards, 40 * scale, pair is PAIRS[0], name == pair[0])
            for pair in PAIRS
            for name in pair
        }
        return interleave(trials, 3)
