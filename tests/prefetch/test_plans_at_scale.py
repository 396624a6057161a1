"""`python -m benchmarks.plan --large` runs the same to its end, which takes minutes."""

import dataclasses
import random
import sys
import threading

import pytest

from rangefetch.client.plans import pack
from rangefetch.ranges import PAGE
from tests.support import faults
from tests.support.jobs import MiB, call, peak_memory, shards, submit, whole
from tests.support.waiting import wait_until


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_100_000_urls_and_10_million_ranges_leave_the_daemon_small_and_serving(origin, daemon):
    chance, client, go = random.Random(0), daemon.client(), threading.Event()
    live = origin.add("live", b"served")
    origin.fault = faults.on_path("[bc]*", faults.hold(go))
    big = list(shards(origin, 1000, 1 << 32, "big"))
    reads = [(url, 0, PAGE) for url in big]
    reads += [(chance.choice(big), chance.getrandbits(18) * PAGE, PAGE) for _ in range(40_000)]
    *pieces, _ = pack(reads)
    # The daemon keeps pieces apart, so the largest one again and again weighs as much as new ones would.
    filler = dataclasses.replace(max(pieces, key=lambda piece: piece.columns.count), urls=[])
    id, number, count = call(daemon, "POST", "/-/jobs", {"kind": "plan"})["id"], 0, 0
    while count < 10_000_000:
        reply = client.control.add_reads(
            id, pieces[number] if pieces[number:] else dataclasses.replace(filler, number=number)
        )
        assert reply["accepted"]
        number, count = number + 1, reply["reads"]

    job = submit(daemon, whole(origin.url(f"corpus/part-{n:06}.npy") for n in range(100_000)))
    assert call(daemon, "GET", f"/-/jobs/{job}")["files"] == 100_000
    wait_until(lambda: origin.active >= 20)
    assert daemon.get(live).body == b"served"
    assert peak_memory(daemon) < 200 * MiB  # The other half of 400 MiB is for the objects' records.
    go.set()
