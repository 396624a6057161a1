"""A batch sampler whose steps are the same on any number of ranks."""

import os
import sys
import traceback
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any

from rangefetch.client import notices
from rangefetch.datasets import ranks, sampler_state
from rangefetch.datasets.ahead import FetchingAhead
from rangefetch.datasets.dataset import Indexable, length_of, whole
from rangefetch.datasets.mixture import Mixture
from rangefetch.datasets.order import shuffled
from rangefetch.errors import Invalid


class BatchSampler:
    """Yields this rank's indices for each step, or for each micro-batch, and has the daemon fetch ahead of them.

    The epochs, each a new shuffle, are laid end to end and cut into global batches. Each rank takes a slice of each.
    It runs from `start_step` for `steps`, or else for the whole batches of the first epoch.
    """

    def __init__(
        self,
        dataset: Indexable,
        global_batch_size: int,
        *,
        seed: int = 0,
        shuffle: bool = True,
        rank: int | None = None,
        world_size: int | None = None,
        micro_batch_size: int | None = None,
        start_step: int = 0,
        steps: int | None = None,
    ) -> None:
        self.dataset = dataset
        self._size = length_of("the dataset", dataset)
        self._global_size = whole("global_batch_size", global_batch_size, 1)
        self._seed, self._shuffle = whole("seed", seed), bool(shuffle)
        self._follows_launcher = rank is None and world_size is None
        self.rank, self.world_size = ranks.rank_and_world_size(rank, world_size, os.environ)
        self._share, left = divmod(self._global_size, self.world_size)
        if left:
            raise Invalid(f"global_batch_size {self._global_size} does not divide evenly among {self.world_size} ranks")
        self._micro_size = self._share if micro_batch_size is None else whole("micro_batch_size", micro_batch_size, 1)
        if self._share % self._micro_size:
            raise Invalid(
                f"micro_batch_size {self._micro_size} does not divide a rank's {self._share} samples of a step "
                f"(global_batch_size {self._global_size}, world_size {self.world_size})"
            )
        start_step = whole("start_step", start_step, 0)
        self._end_step = self._last_step(start_step, steps)
        # These count this rank's samples, from step 0 on.
        self._start = self._taken = start_step * self._share
        self._feeds_workers = False

    def _last_step(self, start_step: int, steps: int | None) -> int:
        if not self._size:
            raise Invalid("the dataset is empty")
        epoch = self._size // self._global_size
        if steps is None and not epoch:
            raise Invalid(f"the dataset's {self._size} items do not fill a global_batch_size of {self._global_size}")
        if steps is None and start_step > epoch:
            raise Invalid(f"start_step {start_step} is past the first epoch's {epoch} steps. Give steps to go on.")
        end = epoch if steps is None else start_step + whole("steps", steps, 0)
        if end > epoch + 1 and isinstance(self.dataset, Mixture) and not self.rank and self.dataset._left_out():
            notices.say(
                f"this run repeats a Mixture that leaves out {self.dataset._left_out():,} items of its datasets. "
                f"To read those items instead, give the Mixture length={end * self._global_size}."
            )
        return end

    def __len__(self) -> int:
        return (self._end_step * self._share - self._start) // self._micro_size

    def __iter__(self) -> Iterator[list[int]]:
        if self._follows_launcher and (now := ranks.of_torch()) not in (None, (self.rank, self.world_size)):
            raise Invalid(
                f"the sampler was made as rank {self.rank} of {self.world_size}, but torch.distributed now says "
                f"rank {now[0]} of {now[1]}. Make it after init_process_group, or give rank and world_size."
            )
        self._taken, self._feeds_workers = self._start, False
        return self._batches(self._start)

    def _batches(self, start: int) -> Iterator[list[int]]:
        """Nothing starts before the first batch is asked for: a DataLoader drops some iterators, and then forks."""
        self._feeds_workers, end = _is_called_for_workers(), self._end_step * self._share
        with FetchingAhead(self.dataset, self._index_at, start, end, f"the sampler of rank {self.rank}") as ahead:
            for first in range(start, end, self._micro_size):
                self._taken = ahead.taken = first + self._micro_size
                yield list(map(ahead.index_at, range(first, first + self._micro_size)))

    def _unplanned_indices(self) -> Iterator[int]:
        """All that it yields, with no plan and no change to its state."""
        return map(self._index_at, range(self._start, self._end_step * self._share))

    def _index_at(self, sample: int) -> int:
        step, within = divmod(sample, self._share)
        epoch, index = divmod(step * self._global_size + self.rank * self._share + within, self._size)
        if not self._shuffle:
            return index
        key = b"sampler %d epoch %d" % (self._seed, epoch)
        # A subclass of Mixture may have a length of its own.
        if isinstance(self.dataset, Mixture) and self.dataset._length == self._size:
            return self.dataset._shuffled(index, key)
        return shuffled(index, self._size, key)

    def state_dict(self, step: int | None = None) -> dict[str, Any]:
        """The state with `step` steps done. Without `step`, it is that after the last batch that was taken."""
        if step is None and self._feeds_workers and not _is_called_for_workers():
            raise Invalid(
                "a DataLoader's workers take batches before they are used, so resuming from here would skip some. "
                "Call state_dict(step) with the number of steps done, or StatefulDataLoader's own state_dict()."
            )
        step, within = divmod(self._taken, self._share) if step is None else (whole("step", step, 0), 0)
        place = {"format": sampler_state.FORMAT, "step": step, "micro_batches": within // self._micro_size}
        return place | {"world_size": self.world_size, "micro_batch_size": self._micro_size} | self._order

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Start from the state instead of `start_step`. The end stays where it is."""
        sampler_state.require_same_order(state, self._order)
        step, done = state["step"], state["micro_batches"]
        if done and (state["world_size"], state["micro_batch_size"]) != (self.world_size, self._micro_size):
            raise Invalid(
                f"the sampler's state is from the middle of step {step}, so it needs its world_size "
                f"{state['world_size']} and micro_batch_size {state['micro_batch_size']}, not {self.world_size} and "
                f"{self._micro_size}. To do that step again, give start_step={step} and load no state."
            )
        if (start := step * self._share + done * self._micro_size) > self._end_step * self._share:
            raise Invalid(f"the sampler's state is at step {step}, past its end at {self._end_step}. Give more steps.")
        self._start = self._taken = start
        self._feeds_workers = False

    @cached_property
    def _order(self) -> dict[str, object]:
        settings = {"global_batch_size": self._global_size, "seed": self._seed, "shuffle": self._shuffle}
        return settings | sampler_state.facts_of(self.dataset)


def _is_called_for_workers() -> bool:
    """Whether torch's or torchdata's DataLoader is handing a batch to a worker. Neither tells its sampler."""
    return any(frame.f_code.co_name == "_try_put_index" for frame, _ in traceback.walk_stack(sys._getframe()))
