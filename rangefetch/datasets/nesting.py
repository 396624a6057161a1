"""Looking through the datasets that are made of others: a `Mixture`, and torch's `Subset` and `ConcatDataset`."""

import bisect
import sys
from collections.abc import Iterator, Sequence
from typing import Any, cast

from rangefetch.datasets.mixture import Mixture


def _is_torch(dataset: object, name: str) -> bool:
    return isinstance(dataset, getattr(sys.modules.get("torch.utils.data"), name, ()))


def _parts(dataset: Any) -> Sequence[Any]:
    if isinstance(dataset, Mixture) or _is_torch(dataset, "ConcatDataset"):
        return cast(Sequence[Any], dataset.datasets)
    return [dataset.dataset] if _is_torch(dataset, "Subset") else []


def all_within(dataset: Any, path: str = "dataset") -> Iterator[tuple[str, Any]]:
    """The dataset and its parts at every depth, each with a path such as `dataset.parts[1]`."""
    yield path, dataset
    for number, part in enumerate(_parts(dataset)):
        yield from all_within(part, f"{path}.parts[{number}]")


def innermost(dataset: Any, index: int) -> tuple[Any, int]:
    """The dataset that an item comes from, and the item's index there."""
    while parts := _parts(dataset):
        if isinstance(dataset, Mixture):
            number, index = dataset._locate(index)
        elif _is_torch(dataset, "Subset"):
            number, index = 0, int(dataset.indices[index]) % len(dataset.dataset)
        else:
            number = bisect.bisect_right(dataset.cumulative_sizes, index)
            index -= number and dataset.cumulative_sizes[number - 1]
        dataset = parts[number]
    return dataset, index
