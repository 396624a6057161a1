"""A dataset that mixes others by weight."""

import math
import operator
import sys
from collections.abc import Iterable, Iterator, Sequence, ValuesView
from fractions import Fraction
from typing import Any, SupportsFloat, SupportsIndex

from rangefetch.client.threads import concurrently
from rangefetch.datasets.dataset import Dataset, Indexable, kind_of, length_of, whole
from rangefetch.datasets.order import Interleaving, shuffled
from rangefetch.errors import Invalid, printable

_LOADING_THREADS = 32


class Mixture(Dataset[Any]):
    """The items of `datasets`, evenly interleaved by `weights`.

    Each dataset is read in laps, each a new shuffle of all its items. By default the weights are the datasets' sizes,
    and `length` is their sum.
    """

    def __init__(
        self,
        datasets: Iterable[Indexable],
        weights: Iterable[SupportsFloat] | None = None,
        *,
        length: int | None = None,
        seed: int = 0,
    ) -> None:
        # Going through a lone dataset, as if it were the list, would read all of it.
        if not isinstance(datasets, list | tuple | Iterator | ValuesView):
            raise Invalid(f"datasets must be a list of datasets. It is {kind_of(datasets)}.")
        self.datasets: tuple[Indexable, ...] = tuple(datasets)
        self._sizes = [length_of(f"datasets[{number}]", one) for number, one in enumerate(self.datasets)]
        if not any(self._sizes):
            raise Invalid("a mixture needs at least one dataset that has items")
        self._weights = _whole_weights(self._sizes if weights is None else weights, self._sizes)
        self._length = sum(self._sizes) if length is None else whole("length", length, 1)
        if self._length > sys.maxsize:
            raise Invalid(f"a mixture's length may be at most {sys.maxsize:,}, not {self._length:,}")
        self._seed = whole("seed", seed)
        self._interleaving = Interleaving(self._weights, b"mixture %d fork" % self._seed)
        self._turns = self._interleaving.turns(self._length)

    def __len__(self) -> int:
        return self._length

    def __repr__(self) -> str:
        return f"<rangefetch.{type(self).__name__} of {len(self)} items from {len(self.datasets)} datasets>"

    def _facts(self) -> dict[str, object]:
        return {"weights": ":".join(map(str, self._weights)), "seed": self._seed}

    def _locate(self, index: SupportsIndex) -> tuple[int, int]:
        """The dataset's number, and the item's index in it."""
        number, turn = self._interleaving.turn_at(self._from_start(index))
        lap, item = divmod(turn, size := self._sizes[number])
        return number, shuffled(item, size, b"mixture %d dataset %d lap %d" % (self._seed, number, lap))

    def _shuffled(self, index: int, key: bytes) -> int:
        """A shuffle that moves each index only within its lap, since a plain shuffle would undo the even shares."""
        number, turn = self._interleaving.turn_at(index)
        first = turn - turn % self._sizes[number]
        size = min(self._sizes[number], self._turns[number] - first)
        return self._interleaving.place_of(
            number, first + shuffled(turn - first, size, b"%b dataset %d from %d" % (key, number, first))
        )

    def _left_out(self) -> int:
        """How many items of the datasets that have a weight are not in the mixture."""
        rows = zip(self._sizes, self._turns, self._weights, strict=True)
        return sum(max(size - turns, 0) for size, turns, weight in rows if weight)

    def _load(self, indices: Sequence[SupportsIndex]) -> Iterator[Any]:
        places = [self._locate(index) for index in indices]
        wanted: dict[int, list[int]] = {}
        for number, index in places:
            wanted.setdefault(number, []).append(index)
        items = {number: _items_of(self.datasets[number], some) for number, some in wanted.items()}
        ours = {number: one for number in wanted if (one := _as_ours(self.datasets[number])) is not None}
        loaded = concurrently(lambda number: ours[number]._load(wanted[number]), list(ours), _LOADING_THREADS)
        items.update(zip(ours, loaded, strict=True))
        return (next(items[number]) for number, _ in places)


def _as_ours(dataset: Any) -> Dataset[Any] | None:
    """None if somebody else's code gives the items, since that may not be safe in another thread."""
    kind = type(dataset)
    is_ours = all(getattr(kind, name, None) is getattr(Dataset, name) for name in ("__getitem__", "__getitems__"))
    return dataset if is_ours else None


def _items_of(dataset: Indexable, indices: list[int]) -> Iterator[Any]:
    batch = getattr(dataset, "__getitems__", None)
    yield from batch(indices) if batch else (dataset[index] for index in indices)


def _whole_weights(weights: Any, sizes: list[int]) -> list[int]:
    """The smallest whole numbers in the same ratio."""
    if not isinstance(weights, list | tuple | range | Iterator | ValuesView) and getattr(weights, "ndim", 0) != 1:
        raise Invalid(f"weights must be a list with a number for each dataset. It is {kind_of(weights)}.")
    exact = [_exact(number, weight) for number, weight in enumerate(weights)]
    if len(exact) != len(sizes):
        raise Invalid(f"each dataset needs one weight, but len(datasets) is {len(sizes)} and len(weights) {len(exact)}")
    if not any(exact):
        raise Invalid("all weights are 0, and at least one must be above 0")
    for number, (weight, size) in enumerate(zip(exact, sizes, strict=True)):
        if weight and not size:
            raise Invalid(f"datasets[{number}] is empty, so its weight must be 0")
    total = sum(exact)
    shares = [weight / total for weight in exact]
    denominator = math.lcm(*(share.denominator for share in shares))
    return [int(share * denominator) for share in shares]


def _exact(number: int, weight: Any) -> Fraction:
    """A float counts to 12 digits, so that 1 - 0.7 is 0.3, and the last bits of a computed weight change no order."""
    try:
        exact = Fraction(operator.index(weight))
    except TypeError:
        try:
            exact = Fraction(f"{weight.__float__():.12g}")
        except (AttributeError, TypeError, ValueError):
            exact = Fraction(-1)
    if exact < 0:
        raise Invalid(f"weights[{number}] must be a finite number from 0, not {printable(repr(weight))}")
    return exact
