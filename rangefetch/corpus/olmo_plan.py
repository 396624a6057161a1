"""The exact reads of an OLMo or OLMo-core run.

Both cut their files into instances of one sequence each, number them through all files, and shuffle the
numbers once for each epoch. A step takes the next global batch, and deals it out to the ranks in turn.

    plan = Plan(run, store, Selection(first=1, last=20, ranks=(1,), world_size=2))
    for url, offset, length in plan: ...
"""

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rangefetch.client.threads import concurrently
from rangefetch.corpus.locations import is_remote, show
from rangefetch.corpus.olmo_order import MAX_INSTANCES, Order, Saved, Shuffled
from rangefetch.corpus.olmo_runs import Run
from rangefetch.corpus.store import Store
from rangefetch.errors import Invalid

MAX_EPOCHS = 1000
_THREADS = 32
_BLOCK = 1 << 16


@dataclass(frozen=True, slots=True)
class Selection:
    first: int = 1
    """Steps count from 1, as in the trainers' logs, and run on through later epochs."""
    last: int | None = None
    """Included. None is the end of the first step's epoch."""
    ranks: tuple[int, ...] = (0,)
    world_size: int = 1
    epoch: int | None = None
    """The epoch of step 1, if not the run's own."""
    global_indices: str | None = None
    """The order of the first step's epoch."""


class Plan:
    """Yields (url, offset, length) in reading order, lazily and as often as asked. Local files are left out.

    Building one asks every file's size, and raises Invalid where the trainer would refuse the run.
    """

    def __init__(self, run: Run, store: Store, selection: Selection) -> None:
        self._run, self._selection = run, selection
        world = selection.world_size
        if run.batch % world:
            raise Invalid(f"a global batch of {run.batch:,} sequences cannot be split among {world:,} ranks")
        self._epoch = run.epoch if selection.epoch is None else selection.epoch
        if run.core and self._epoch < 1:
            raise Invalid("OLMo-core counts epochs from 1")
        files = list(dict.fromkeys(run.paths + run.masks))
        store.prepare(files)
        counts = _counts(run, dict(zip(files, concurrently(store.size, files, _THREADS), strict=True)))
        self._instances = instances = sum(counts)
        if instances > MAX_INSTANCES:
            raise Invalid(f"the data has {instances:,} instances, over OLMo's limit of {MAX_INSTANCES:,}")
        self._starts = np.cumsum([0, *counts])
        if run.core:
            self._length, self._used = instances, instances - instances % run.batch
        else:
            self._length = self._used = (instances if run.drop_last else instances + world - 1) // world * world
        self._steps = (self._used if run.drop_last else self._used + run.batch - 1) // run.batch
        if not self._steps:
            raise Invalid(
                f"the data has {instances:,} sequences of {run.sequence_length:,} tokens, "
                f"too few for one batch of {run.batch:,}"
            )
        self._first = selection.first - 1 + run.skipped
        whole_epoch = (self._first // self._steps + 1) * self._steps
        self._end = whole_epoch if selection.last is None else selection.last + run.skipped
        if self._end - self._first > MAX_EPOCHS * self._steps:
            raise Invalid(
                f"those steps span over {MAX_EPOCHS:,} epochs of {self._steps:,} steps. "
                "Prefetch the whole corpus instead."
            )
        self._opening = self._order(self._first // self._steps, selection.global_indices)

    def __iter__(self) -> Iterator[tuple[str, int, int]]:
        run, steps = self._run, self._steps
        for passed in range(self._first // steps, (self._end - 1) // steps + 1):
            first, end = self._first - passed * steps, self._end - passed * steps
            order = self._opening if first >= 0 else self._order(passed, None)
            # OLMo reads an epoch's incomplete last batch even where it then drops it.
            stop = self._used if end >= steps else end * run.batch
            for start in range(max(first, 0) * run.batch, stop, _BLOCK):
                yield from self._reads(order, start, min(start + _BLOCK, stop))

    def _reads(self, order: Order, start: int, end: int) -> Iterator[tuple[str, int, int]]:
        run, selection = self._run, self._selection
        ours = np.isin(np.arange(start, end) % selection.world_size, selection.ranks)
        instances = order.between(start, end)[ours]
        files = np.searchsorted(self._starts, instances, side="right") - 1
        kinds = [(run.paths, run.sequence_length * run.item_size), (run.masks, run.sequence_length)]
        for file, place in zip(files.tolist(), (instances - self._starts[files]).tolist(), strict=True):
            for paths, length in kinds:
                if paths and is_remote(paths[file]):
                    yield paths[file], place * length, length

    def _order(self, passed: int, path: str | None) -> Order:
        if path is not None:
            return Saved(path, self._instances, self._length)
        run, epoch = self._run, self._epoch + passed
        seed = run.seed + epoch
        if run.order_folder is not None:
            chunk = f"_chunk{run.chunk}" if run.chunk > 1 else ""
            fields = f"{chunk}_dataset_size{self._instances}_epoch{epoch}_seed{run.seed}_v1"
            path = os.path.join(run.order_folder, f"global_indices{fields if run.core else ''}.npy")
            # The file is only a short cut, and may be missing, half written or left from another epoch.
            with contextlib.suppress(ValueError):
                if (saved := Saved(path, self._instances, self._length)).is_shuffle(seed, run.chunk):
                    return saved
        return Shuffled(self._instances, seed, run.chunk)


def _counts(run: Run, sizes: dict[str, int]) -> list[int]:
    """The instances in each file."""
    unit = run.sequence_length * run.chunk
    for path, mask in zip(run.paths, run.masks, strict=False):
        tokens = sizes[path] // run.item_size
        if tokens != sizes[mask] and (run.core or tokens // unit != sizes[mask] // unit):
            raise Invalid(f"{show(path)} has {tokens:,} tokens, but its label mask {show(mask)} has {sizes[mask]:,}")
    return [sizes[path] // (run.item_size * unit) * run.chunk for path in run.paths]
