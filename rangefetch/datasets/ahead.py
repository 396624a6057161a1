"""Keeping the daemon's plan ahead of a sampler, for as long as the sampler is being gone through."""

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any

from rangefetch.address_space import try_thread
from rangefetch.client import notices
from rangefetch.client.channel import Channel
from rangefetch.client.control import ControlClient, NoSuchJob
from rangefetch.client.plans import END_OF_PIECE, Read, pack
from rangefetch.datasets.nesting import all_within, innermost
from rangefetch.datasets.sharded import ShardedDataset
from rangefetch.errors import Unavailable

# Computing reads takes the interpreter from the trainer, so it is done in doses, and only as far as a window goes.
_SAMPLES_AHEAD = 16384
_DOSE = 1024
_POLL = 1.0
_TIMEOUT = 15.0


class FetchingAhead:
    """A context with a thread and a plan for each daemon that the dataset reads from. It never makes its caller wait.

    `index_at` gives the index of the reader's nth sample. The reader keeps `taken` at the number of its next one.
    """

    def __init__(self, dataset: Any, index_at: Callable[[int], int], taken: int, end: int, name: str) -> None:
        self.taken = taken
        self._dataset, self._end, self._name = dataset, end, name
        self._planned = {
            one._client._channel.path: taken for _, one in all_within(dataset) if isinstance(one, ShardedDataset)
        }
        """For each daemon's socket, the first sample that its plan has not come to."""
        self.index_at = functools.lru_cache(3 * _SAMPLES_AHEAD if self._planned else 0)(index_at)
        """The reader finds here what a plan has computed already."""
        # Held inside the context. An Event is not safe to set from the garbage collector, or in a forked worker.
        self._open = threading.Lock()

    def __enter__(self) -> "FetchingAhead":
        self._open.acquire()
        for socket in self._planned:
            try_thread(functools.partial(self._keep, socket), "rangefetch-plan")  # Reads work without it.
        return self

    def __exit__(self, *_: object) -> None:
        self._open.release()

    def _pause(self) -> bool:
        """False if the context has ended."""
        if self._open.acquire(timeout=_POLL):
            self._open.release()
        return self._open.locked()

    def _keep(self, socket: str) -> None:
        """Readers wait for a daemon that is away, and say so. This only tries again, while the context lasts."""
        channel = Channel(socket, timeout=_TIMEOUT)
        try:
            while self._open.locked():
                with contextlib.suppress(NoSuchJob, Unavailable):
                    if self._feed(ControlClient(channel), socket) in ("done", "cancelled"):
                        return
                self._pause()
                self._planned[socket] = self.taken
        except Exception as error:  # It may come from the dataset's own code, and the reader then meets it too.
            notices.say(f"{self._name} has stopped fetching ahead: {error}")
        finally:
            channel.close()

    def _feed(self, control: ControlClient, socket: str) -> str:
        """Make a plan, and add to it until it or the context ends. Returns its last state."""
        pieces, state = pack(self._reads(socket)), "running"
        id = control.create_job({"kind": "plan", "name": self._name, "attended": True})
        try:
            while state == "running" and self._open.locked():
                if self._planned[socket] < self.taken + _SAMPLES_AHEAD and (piece := next(pieces, None)):
                    plan = control.add_reads(id, piece)
                    state = plan["state"] if plan["accepted"] else "expired"
                elif self._pause():
                    state = control.job(id)["state"]
        finally:
            control.abandon(id)
        return state

    def _reads(self, socket: str) -> Iterator[Read]:
        while (sample := self._planned[socket]) < self._end and self._open.locked():
            if sample < self.taken - _SAMPLES_AHEAD:  # The reader has run far past the plan.
                self._planned[socket] = self.taken
                continue
            self._planned[socket] = sample + 1
            dataset, index = innermost(self._dataset, self.index_at(sample))
            if isinstance(dataset, ShardedDataset) and dataset._client._channel.path == socket:
                yield dataset._range_of(index)
            if not (sample + 1) % _DOSE:  # However few of the samples this daemon serves.
                yield END_OF_PIECE
