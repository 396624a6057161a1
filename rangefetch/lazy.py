"""The classes that are imported on first use, because they load NumPy and more."""

import importlib
from typing import Any

_MODULES = {
    "BatchSampler": "datasets.batch_sampler",
    "Mixture": "datasets.mixture",
    "TarDataset": "datasets.tars",
    "TokenDataset": "datasets.tokens",
    "WidsFiles": "datasets.wids",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"rangefetch.{_MODULES[name]}"), name)
