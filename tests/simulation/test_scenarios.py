"""A few scenarios, and proof that they notice the faults that they are there for."""

import sys

import pytest

from rangefetch.cache.cache import Cache
from rangefetch.engine import state, versions
from rangefetch.origin import health, transfer, version
from rangefetch.origin.faults import Fault
from tests.faults.shards import each
from tests.simulation.model import Violation
from tests.simulation.scenario import run_scenario


@pytest.mark.parametrize("seed", range(1, 5))
def test_the_invariants_hold(tmp_path, seed):
    assert run_scenario(seed, tmp_path).counts["reads"] > 100


def test_a_seed_repeats_its_scenario(tmp_path):
    first, second = (run_scenario(3, tmp_path / name) for name in "ab")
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
        self._tasks.spawn("disk", self.remove(record))

    real = Cache.supersede
    patch.setattr(Cache, "supersede", supersede)


FAULTS = {
    "a newer version deletes the locked one": (delete_replaced_versions, "slow"),
    "a pin does not fix its version": (lambda patch: patch.setattr(state.ObjectState, "hold", lambda *_: None), "slow"),
    "a cut reply with a digest is kept": (keep_cut_replies, "flipped bit, cut"),
    "a change of mirror is a change of version": (name_versions_by_one_replica, "refused"),
    "each cached read waits for a dead origin": (wait_for_every_check, "silent"),
    "a 404 is believed at once": (lambda patch: patch.setattr(state, "_MINUTE", 0.0), "404"),
    "another ETag is believed at once": (lambda patch: patch.setattr(state, "_CHANGE", 0.0), "another ETag"),
    "a 403 ends a read": (give_up_on_refusals, "403"),
}


@each(("put_back", "kind"), FAULTS)
def test_a_fault_that_is_put_back_fails_a_scenario_that_passes_without_it(tmp_path, monkeypatch, put_back, kind):
    """Origins have only the kind of fault that shows it, which keeps the search short."""
    with monkeypatch.context() as patch, pytest.raises(Violation) as caught:
        put_back(patch)
        for seed in range(200):
            run_scenario(seed, tmp_path / str(seed), only=kind)
    print(f"caught by seed {seed}: {caught.value}")
    assert f"--seed {seed}" in caught.value.__notes__[-1]
    run_scenario(seed, tmp_path / "without", only=kind)
