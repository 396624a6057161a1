"""Verified, cached byte ranges from HTTP and S3: exactly the origin's bytes, or an error that names the cause."""

import importlib
import sys
from typing import TYPE_CHECKING, Any

from rangefetch import release
from rangefetch.client.client import Client
from rangefetch.errors import Denied, Error, Invalid, NotFound, ObjectChanged, OutOfRange, Unavailable

if TYPE_CHECKING:
    from rangefetch.datasets.tars import TarDataset
    from rangefetch.datasets.tokens import TokenDataset
    from rangefetch.datasets.wids import WidsFiles

__version__ = release.VERSION

__all__ = [
    "Client",
    "Denied",
    "Error",
    "Invalid",
    "NotFound",
    "ObjectChanged",
    "OutOfRange",
    "TarDataset",
    "TokenDataset",
    "Unavailable",
    "WidsFiles",
]

_LAZY = {"TarDataset": "tars", "TokenDataset": "tokens", "WidsFiles": "wids"}

# Pickles made by 0.1.0 look for those three classes in these modules.
sys.modules["rangefetch.client.datasets"] = sys.modules["rangefetch.client.wids"] = sys.modules[__name__]


def __getattr__(name: str) -> Any:
    """The datasets load NumPy and more, so they are imported on first use."""
    if name not in _LAZY:
        raise AttributeError(f"module 'rangefetch' has no attribute '{name}'")
    return getattr(importlib.import_module(f"rangefetch.datasets.{_LAZY[name]}"), name)
