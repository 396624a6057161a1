"""An origin that takes few requests at a time, on real sockets."""

import threading
import time

from rangefetch.ranges import PAGE
from tests.faults.shards import Shard, each, in_parallel, scattered
from tests.support import faults


def above(limit, refusal):
    """Serve `limit` requests at a time, each for 20 ms, and refuse the others."""
    slots = threading.Semaphore(limit)

    def fault(request, reply):
        if not slots.acquire(blocking=False):
            return refusal(request, reply)
        time.sleep(0.02)
        slots.release()

    return fault


@each("refusal", {"XML": faults.SLOW_DOWN, "no body": faults.status(503)})
def test_256_readers_get_through_an_origin_that_takes_four_at_a_time(patient, origin, refusal):
    shards = [Shard(origin, 32 * PAGE) for _ in range(32)]
    origin.fault = above(4, refusal)
    reads = [(shard, offset) for offset in scattered(8) for shard in shards]
    in_parallel(lambda read: read[0].get(patient, read[1]), reads)
    assert sum(request.status == 503 for request in origin.requests) <= len(reads)
