"""A few scenarios, and proof that they notice the faults that they are there for."""

import sys

import pytest

from rangefetch.cache.records import Records
from rangefetch.engine import state, versions
from rangefetch.origin import health, transfer, version
from rangefetch.origin.faults import Fault
from rangefetch.ranges import SEGMENT
from tests.faults.shards import each
from tests.simulation.model import Violation
from tests.simulation.scenario import run_scenario


@pytest.mark.parametrize(("seed", "brief", "shards"), [(1, True, 3), (2, False, 1), (4, True, 2)])
def test_the_invariants_hold(tmp_path, seed, brief, shards):
    assert run_scenario(seed, tmp_path, brief=brief, shards=shards).counts["reads"] > 100


def test_cached_reads_do_not_keep_waiting_behind_a_parent_that_lacks_some_first_pages(tmp_path):
    assert run_scenario(623757832, tmp_path, shards=1).counts["reads"] > 100


@pytest.mark.parametrize(
    "seed",
    [
        pytest.param(59499285, id="a job waits for a stuck disk before it counts"),
        pytest.param(59499308, id="a refusal of a replaced version does not fail a new reader"),
    ],
)
def test_the_invariants_hold_at_a_rare_coincidence(tmp_path, seed):
    assert run_scenario(seed, tmp_path, shards=1).counts["reads"] > 100


def test_a_seed_repeats_its_scenario(tmp_path):
    first, second = (run_scenario(3, tmp_path / name, brief=True, shards=2) for name in "ab")
    assert (first.events, first.counts) == (second.events, second.counts)


def keep_cut_replies(patch):
    real = transfer.Transfer._next

    async def next_or_keep(self, reply, attempt):
        held = sys._getframe(1).f_locals
        try:
            return await real(self, reply, attempt)
        except Fault:
            self._accept(attempt, held["start"], bytes(held["held"]))
            raise

    patch.setattr(transfer.Transfer, "_next", next_or_keep)


def give_up_on_refusals(patch):
    async def review(self, handle, target, progress, error):
        if isinstance(error, versions.Denied):
            raise error
        await real(self, handle, target, progress, error)

    real = versions.Versions._review_fetch
    patch.setattr(versions.Versions, "_review_fetch", review)


def wait_for_every_check(patch):
    patch.setattr(health, "SLOW_FOR", 0.0)


def name_versions_by_one_replica(patch):
    patch.setattr(version.Version, "fingerprints", property(lambda self: set()))


def delete_replaced_versions(patch):
    def supersede(self, record):
        real(self, record)
        self._tasks.spawn("disk", self._updates.evict(record, 0, SEGMENT, SEGMENT))

    real = Records.supersede
    patch.setattr(Records, "supersede", supersede)


def ignore_holds(patch):
    patch.setattr(state.ObjectState, "hold", lambda *_: None)


# Each has the only kind of fault that origins then have, and a seed that shows it. If a change of timing means that
# the seed no longer does, the search goes on from there, and prints the seed to put here.
FAULTS = {
    "a newer version deletes the locked one": (delete_replaced_versions, "slow", 74),
    "a pin does not fix its version": (ignore_holds, "slow", 32),
    "a cut reply with a digest is kept": (keep_cut_replies, "flipped bit, cut", 313),
    "a change of mirror is a change of version": (name_versions_by_one_replica, "refused", 107),
    "each cached read waits for a dead origin": (wait_for_every_check, "silent", 43),
    "a 404 is believed at once": (lambda patch: patch.setattr(state, "_MINUTE", 0.0), "404", 0),
    "another ETag is believed at once": (lambda patch: patch.setattr(state, "_CHANGE", 0.0), "another ETag", 7),
    "a 403 ends a read": (give_up_on_refusals, "403", 0),
}


@each(("put_back", "kind", "first"), FAULTS)
def test_a_fault_that_is_put_back_fails_a_scenario_that_passes_without_it(tmp_path, monkeypatch, put_back, kind, first):
    with monkeypatch.context() as patch, pytest.raises(Violation) as caught:
        put_back(patch)
        for seed in range(first, first + 400):
            run_scenario(seed, tmp_path / str(seed), only=kind, brief=True, shards=1)
    print(f"caught by seed {seed}: {caught.value}")
    assert f"--seed {seed} --only {kind!r} --brief" in caught.value.__notes__[-1]
    run_scenario(seed, tmp_path / "without", only=kind, brief=True, shards=1)
