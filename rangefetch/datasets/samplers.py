"""Going through a sampler's order without moving the sampler."""

import copy
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, cast

from rangefetch.errors import Invalid


def indices_of(order: Iterable[Any], dataset: object) -> Iterator[SupportsIndex]:
    if own := getattr(order, "_unplanned_indices", None):  # Going through our BatchSampler would make a second plan.
        return cast(Iterator[int], own())
    return _flatten(_private(order, dataset))


def _private(order: Iterable[Any], dataset: object) -> Iterable[Any]:
    """A copy of whatever may have a position or a generator of its own. Datasets are shared with it."""
    stateful = hasattr(order, "state_dict")
    if not stateful and (isinstance(order, Sequence | Iterator) or hasattr(order, "ndim")):
        return order
    shared: dict[int, Any] = {id(dataset): dataset}
    sampler: object = order
    while sampler is not None and id(sampler) not in shared:
        shared |= {
            id(one): one for name in ("dataset", "data_source") if (one := getattr(sampler, name, None)) is not None
        }
        sampler = getattr(sampler, "sampler", None)
        stateful |= hasattr(sampler, "state_dict")
    try:
        return copy.deepcopy(order, shared)
    except Exception as error:  # Copying runs the sampler's own code.
        if stateful:
            raise Invalid(
                f"this sampler has a state and cannot be copied ({error}). Give a list of its indices."
            ) from None
        return order


def _flatten(order: Iterable[Any]) -> Iterator[SupportsIndex]:
    for entry in order:
        if isinstance(entry, list | tuple | range) or getattr(entry, "ndim", 0) > 0:
            yield from entry
        else:
            yield entry
