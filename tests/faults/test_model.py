"""Any sequence of reads, damage, replacements, full disks, evictions and restarts, against a model.

The invariant: a read gives the exact bytes of one version, or a typed error that the history justifies.
"""

import os
import random
from contextlib import suppress

from hypothesis import HealthCheck, Phase, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, precondition, rule, run_state_machine_as_test

import rangefetch
from rangefetch.ranges import PAGE, parse_content_range
from tests.faults.shards import Shard
from tests.support import damage, faults

shards = st.integers(0, 1)
sizes = st.sampled_from([12 * PAGE, 12 * PAGE, 12 * PAGE + 1, 5 * PAGE - 1, 100, 0])
spans = st.lists(
    st.tuples(st.integers(0, 12), st.sampled_from([0, 1, PAGE - 1]), st.sampled_from([1, 50, PAGE, 3 * PAGE + 1])),
    min_size=1,
    max_size=4,
).map(lambda drawn: [(page * PAGE + within, length) for page, within, length in drawn])


class Model(RuleBasedStateMachine):
    def __init__(self, daemon, origin, sabotage):
        super().__init__()
        self.daemon, self.origin, self.sabotage = daemon, origin, sabotage
        self.shards = [Shard(origin, 12 * PAGE) for _ in range(2)]
        self.versions = {shard: [shard.content] for shard in self.shards}
        self.etags = {}
        self.restarted = False
        self.client = None
        self.new_client()

    def narrow(self, known, name, shard, fits):
        """What one client, or one ETag, has seen must all be true of a single version."""
        known[name] = [version for version in known.get(name, self.versions[shard]) if fits(version)]
        assert known[name], "no single version explains these reads"

    def client_reads(self, shard, wanted, read):
        try:
            pieces = read()
        except rangefetch.ObjectChanged:
            assert any(version is not shard.content for version in self.seen.get(shard, self.versions[shard]))
        except rangefetch.OutOfRange:
            assert any(max(map(sum, wanted)) > len(version) for version in self.versions[shard])
        else:
            assert [len(piece) for piece in pieces] == [length for _, length in wanted]

            def exact(version):
                return pieces == [version[at : at + length] for at, length in wanted]

            self.narrow(self.seen, shard, shard, exact)

    @rule(index=shards, wanted=spans)
    def read(self, index, wanted):
        shard = self.shards[index]
        for span in wanted:
            self.client_reads(shard, [span], lambda span=span: [self.client.read(shard.url, *span)])

    @rule(index=shards, wanted=spans)
    def read_many(self, index, wanted):
        shard = self.shards[index]
        self.client_reads(shard, wanted, lambda: self.client.read_many([(shard.url, *span) for span in wanted]))

    @rule(index=shards, wanted=spans)
    def read_over_http(self, index, wanted):
        for offset, length in wanted:
            self.request(self.shards[index], offset, length)

    def request(self, shard, offset, length):
        response = shard.request(self.daemon, offset, length)
        assert response.status in (206, 416), response.body
        size = parse_content_range(response.headers["Content-Range"]).total
        if response.status == 416:
            assert offset >= size
            assert size in map(len, self.versions[shard])
        else:

            def exact(version):
                return (size, response.body) == (len(version), version[offset : offset + length])

            self.narrow(self.etags, response.headers["ETag"], shard, exact)

    @rule()
    def new_client(self):
        if self.client:
            self.client.close()
        self.client, self.seen = rangefetch.Client(self.daemon.socket), {}

    @rule(index=shards, size=sizes)
    def replace(self, index, size):
        shard = self.shards[index]
        shard.replace(size)
        self.versions[shard].append(shard.content)

    @rule(seed=st.integers(0, 1000))
    def harm(self, seed):
        chance = random.Random(seed)
        for path in self.daemon.segments():
            damage.at_random(path, chance)

    @rule(size=st.sampled_from([0, 100, damage.HEADER + 12, damage.page_at(0), damage.page_at(4) - 1]))
    def truncate(self, size):
        for path in self.daemon.segments():
            with suppress(FileNotFoundError):
                os.truncate(path, size)

    @rule(fault=st.sampled_from([fault for kind in ("cut", "wrong", "errors") for fault in faults.KINDS[kind]]))
    def spoil_the_next_reply(self, fault):
        self.origin.fault = faults.first(1, fault)

    @rule()
    def fill_the_disk_for_a_read(self):
        self.sabotage.order(write={"errno": "ENOSPC"})
        for shard in self.shards:
            self.request(shard, 0, 13 * PAGE)
        self.sabotage.heal()

    @rule()
    def evict(self):
        filler = Shard(self.origin)
        filler.url += "?corpus=other"
        filler.read_all(self.client)

    @precondition(lambda self: not self.restarted)
    @rule(kill=st.booleans())
    def restart(self, kill):
        self.restarted = True
        self.daemon.kill() if kill else self.daemon.stop()
        self.daemon.start()

    def teardown(self):
        self.client.close()


def test_every_read_is_exact_bytes_of_one_version_or_a_typed_error(start_daemon, origin, sabotage):
    daemon = start_daemon("--max-size", "1MiB", "--deadline", "60s", launcher=sabotage.launcher)
    run_state_machine_as_test(
        lambda: Model(daemon, origin, sabotage),
        settings=settings(
            max_examples=int(os.environ.get("RANGEFETCH_TEST_EXAMPLES", 12)),
            stateful_step_count=60,
            phases=[Phase.generate],  # Shrinking would restart the daemon for minutes.
            suppress_health_check=list(HealthCheck),
        ),
    )
