"""What every dataset of ours does with an index or a batch of them."""

import operator
from collections.abc import Iterator, Sequence
from typing import Any, Generic, Protocol, SupportsIndex, TypeVar

from rangefetch.errors import Invalid, printable

Item = TypeVar("Item")


class Indexable(Protocol):
    """Anybody's map-style dataset."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


class Dataset(Generic[Item]):
    def __len__(self) -> int:
        raise NotImplementedError

    def __getitem__(self, index: SupportsIndex) -> Item:
        return next(self._load([index]))

    def __getitems__(self, indices: Sequence[SupportsIndex]) -> list[Item]:
        """A batch, whose misses are fetched together. A DataLoader calls this."""
        if type(self).__getitem__ is Dataset.__getitem__:
            return list(self._load(indices))
        return [self[index] for index in indices]  # A subclass overrides __getitem__, which must not be bypassed.

    def _from_start(self, index: SupportsIndex) -> int:
        number, length = operator.index(index), len(self)
        if not -length <= number < length:
            raise IndexError(f"index {number} is out of range for a dataset of {length} items")
        return number % length

    def _facts(self) -> dict[str, object]:
        """What, besides its length, tells it from other datasets. Checkpoints store these."""
        raise NotImplementedError

    def _load(self, indices: Sequence[SupportsIndex]) -> Iterator[Item]:
        """The call reads the bytes, in any thread. A user's code, such as a transform, runs only as items are taken."""
        raise NotImplementedError


def whole(name: str, value: Any, least: int | None = None) -> int:
    """An argument as Python's integer, since NumPy's would overflow."""
    try:
        if (number := operator.index(value)) >= (number if least is None else least):
            return number
    except TypeError:
        pass
    bound = "" if least is None else " above 0" if least else " from 0"
    raise Invalid(f"{name} must be a whole number{bound}, not {printable(repr(value))}")


def length_of(name: str, dataset: Any) -> int:
    if isinstance(dataset, str | bytes) or not hasattr(dataset, "__len__") or not hasattr(dataset, "__getitem__"):
        raise Invalid(f"{name} must have a length and items by index, as a TokenDataset has. It is {kind_of(dataset)}.")
    return len(dataset)


def kind_of(value: object) -> str:
    return f"of type {type(value).__name__}"
