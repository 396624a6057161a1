"""The exact reads of an OLMo or OLMo-core run.

Both cut their files into instances of one sequence each, number them through all files, and shuffle the
numbers once for each epoch. A step takes the next global batch, and deals it out to the ranks in turn.
"""

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from rangefetch.client.threads import concurrently
from rangefetch.corpus import Store, read_corpus
from rangefetch.corpus.format import DocumentFormat
from rangefetch.corpus.locations import is_remote, show
from rangefetch.errors import Invalid
from rangefetch.formats.olmo.core import find_core_run
from rangefetch.formats.olmo.order import MAX_INSTANCES, SavedOrder, ShuffledOrder
from rangefetch.formats.olmo.run import ITEM_SIZES, TrainingRun, sequences

MAX_EPOCHS = 1000
_THREADS = 32
_BLOCK = 1 << 16


@dataclass(frozen=True, slots=True)
class Steps:
    """Which of a run's reads are wanted. Each field is the flag of the same name."""

    steps: tuple[int, int | None] | None = None
    """The first and the last, counted from 1 and on through later epochs. With no last, to the epoch's end."""
    ranks: tuple[int, ...] | None = None
    world_size: int | None = None
    epoch: int | None = None
    global_indices: str | None = None
    follow: bool = False
    sequence_length: int | None = None
    batch_tokens: int | None = None
    dtype: str | None = None
    seed: int | None = None


def find_run(
    steps: Steps, arguments: Sequence[str], store: Store, formats: Sequence[DocumentFormat], **mix: str | None
) -> TrainingRun:
    """From a config among the CORPUS arguments, or else from the flags."""
    flags = {
        "--sequence-length": steps.sequence_length,
        "--batch-tokens": steps.batch_tokens,
        "--dtype": steps.dtype,
        "--seed": steps.seed,
    }
    given = [flag for flag, value in flags.items() if value is not None]
    if (run := find_core_run(arguments, store, formats, mix)) is None:
        found = read_corpus(arguments, store, formats, None, **mix)
        run = next((one for one in found.configs if isinstance(one, TrainingRun)), None)
        if run and run.paths != found.sequence:
            raise Invalid("steps belong to one run: give its config and nothing else")
    if run:
        if given:
            raise Invalid(f"{given[0]} is for a corpus without a config. Change the config instead.")
        return run
    if steps.sequence_length and steps.batch_tokens and steps.dtype and steps.seed is not None:
        batch = sequences(steps.batch_tokens, steps.sequence_length, "--batch-tokens")
        return TrainingRun(True, found.sequence, ITEM_SIZES[steps.dtype], steps.sequence_length, batch, steps.seed)
    raise Invalid(
        "a run's reads are worked out from an OLMo config or OLMo-core's config.json, and the corpus is "
        f"neither. For OLMo-core, you can add {', '.join(flag for flag in flags if flag not in given)}."
    )


class RunReads:
    """Yields (url, offset, length) in reading order, lazily and as often as asked. Local files are left out.

    Building one asks every file's size, and raises Invalid where the trainer would refuse the run.
    """

    def __init__(self, run: TrainingRun, store: Store, wanted: Steps, *, onward: bool = False) -> None:
        """With `onward`, steps with no last one go on through later epochs."""
        self._world = world = wanted.world_size or 1
        self._run, self._ranks = run, wanted.ranks or tuple(range(world))
        first, last = wanted.steps or (1, None)
        if run.batch % world:
            raise Invalid(f"a global batch of {run.batch:,} sequences cannot be split among {world:,} ranks")
        self._epoch = run.epoch if wanted.epoch is None else wanted.epoch
        if run.core and self._epoch < 1:
            raise Invalid("OLMo-core counts epochs from 1")
        files = list(dict.fromkeys(run.paths + run.masks))
        store.prepare(files)
        store.begin("sizing")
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
        self._first = first - 1 + run.skipped
        whole_epoch = (self._first // self._steps + (MAX_EPOCHS if onward else 1)) * self._steps
        self._end = whole_epoch if last is None else last + run.skipped
        if self._end - self._first > MAX_EPOCHS * self._steps:
            raise Invalid(
                f"those steps span over {MAX_EPOCHS:,} epochs of {self._steps:,} steps. "
                "Prefetch the whole corpus instead."
            )
        store.begin(f"shuffling {instances:,} sequences")
        self._first_order = self._order(self._first // self._steps, wanted.global_indices)

    def __iter__(self) -> Iterator[tuple[str, int, int]]:
        run, steps = self._run, self._steps
        for epochs_done in range(self._first // steps, (self._end - 1) // steps + 1):
            first, end = self._first - epochs_done * steps, self._end - epochs_done * steps
            order = self._first_order if first >= 0 else self._order(epochs_done, None)
            # OLMo reads an epoch's incomplete last batch even where it then drops it.
            stop = self._used if end >= steps else end * run.batch
            for start in range(max(first, 0) * run.batch, stop, _BLOCK):
                yield from self._reads(order, start, min(start + _BLOCK, stop))

    def _reads(self, order: SavedOrder | ShuffledOrder, start: int, end: int) -> Iterator[tuple[str, int, int]]:
        run = self._run
        ours = np.isin(np.arange(start, end) % self._world, self._ranks)
        instances = order.between(start, end)[ours]
        files = np.searchsorted(self._starts, instances, side="right") - 1
        kinds = [(run.paths, run.sequence_length * run.item_size), (run.masks, run.sequence_length)]
        for file, place in zip(files.tolist(), (instances - self._starts[files]).tolist(), strict=True):
            for paths, length in kinds:
                if paths and is_remote(paths[file]):
                    yield paths[file], place * length, length

    def _order(self, epochs_done: int, path: str | None) -> SavedOrder | ShuffledOrder:
        if path is not None:
            return SavedOrder(path, self._instances, self._length)
        run, epoch = self._run, self._epoch + epochs_done
        seed = run.seed + epoch
        if run.order_folder is not None:
            chunk = f"_chunk{run.chunk}" if run.chunk > 1 else ""
            fields = f"{chunk}_dataset_size{self._instances}_epoch{epoch}_seed{run.seed}_v1"
            path = os.path.join(run.order_folder, f"global_indices{fields if run.core else ''}.npy")
            # The file is only a short cut, and may be missing, half written or left from another epoch.
            with contextlib.suppress(ValueError):
                if (saved := SavedOrder(path, self._instances, self._length)).is_shuffle(seed, run.chunk):
                    return saved
        return ShuffledOrder(self._instances, seed, run.chunk)


def _counts(run: TrainingRun, sizes: dict[str, int]) -> list[int]:
    """The instances in each file."""
    unit = run.sequence_length * run.chunk
    for path, mask in zip(run.paths, run.masks, strict=False):
        tokens = sizes[path] // run.item_size
        if tokens != sizes[mask] and (run.core or tokens // unit != sizes[mask] // unit):
            raise Invalid(f"{show(path)} has {tokens:,} tokens, but its label mask {show(mask)} has {sizes[mask]:,}")
    return [sizes[path] // (run.item_size * unit) * run.chunk for path in run.paths]
