"""The state of a `BatchSampler`, as checkpoints store it: one flat dict of numbers and text."""

from collections.abc import Mapping
from typing import Any

from rangefetch.datasets.dataset import Dataset
from rangefetch.datasets.nesting import all_within
from rangefetch.errors import Invalid, printable

FORMAT = 1
_PLACE = ("format", "step", "micro_batches", "world_size", "micro_batch_size")
"""The other keys say what the order depends on."""
_MOST_SHOWN = 3


def facts_of(dataset: Any) -> dict[str, object]:
    """What tells this data from other data."""
    return {
        f"{path}.{name}": value
        for path, one in all_within(dataset)
        for name, value in {"length": len(one), **(one._facts() if isinstance(one, Dataset) else {})}.items()
    }


def require_same_order(state: Any, ours: Mapping[str, object]) -> None:
    format = state.get("format") if isinstance(state, Mapping) else None
    if type(format) is int and format > FORMAT:
        raise Invalid(f"the sampler's state has format {format}, and this release reads {FORMAT}. Upgrade rangefetch.")
    if format != FORMAT or not all(type(state.get(name)) is int and state[name] >= 0 for name in _PLACE):
        raise Invalid("this is not the state of a rangefetch.BatchSampler")
    names = [name for name in {**ours, **state} if name not in _PLACE and state.get(name) != ours.get(name)]
    if names:
        # A mixture's length and weights follow its parts by default, so the parts are the likelier cause.
        shown = sorted(names, key=lambda name: name in ("dataset.length", "dataset.weights"))[:_MOST_SHOWN]
        differences = "; ".join(
            f"{name} was {state.get(name, 'absent')}, and is {ours.get(name, 'absent')}" for name in shown
        )
        more = f"; and {len(names) - len(shown)} more" if len(names) > len(shown) else ""
        raise Invalid(
            f"the sampler's state is from other data or settings: {printable(differences, 2000)}{more}. "
            f"To go on all the same, give start_step={state['step']} and load no state."
        )
