"""The classes that are imported on first use, because they load NumPy and more."""

import importlib
import sys
from typing import Any

_MODULES = {
    "TarDataset": "datasets.tars",
    "TokenDataset": "datasets.tokens",
    "WidsFiles": "datasets.wids",
}

# Pickles made by 0.1.0 look for the classes in these modules, which no longer exist.
for _old in ("client.datasets", "client.wids"):
    sys.modules[f"rangefetch.{_old}"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(name)
    return getattr(importlib.import_module(f"rangefetch.{_MODULES[name]}"), name)
