"""Verified, cached byte ranges from HTTP and S3: exactly the origin's bytes, or an error that names the cause."""

import importlib
from typing import TYPE_CHECKING, Any

from rangefetch import release
from rangefetch.client.client import Client
from rangefetch.errors import Denied, Error, Invalid, NotFound, ObjectChanged, OutOfRange, Unavailable

if TYPE_CHECKING:
    from rangefetch.client.datasets import TarDataset, TokenDataset
    from rangefetch.client.wids import WidsFiles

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

_LAZY = {"TarDataset": "datasets", "TokenDataset": "datasets", "WidsFiles": "wids"}


def __getattr__(name: str) -> Any:
    """These load NumPy and more, so they wait until they are asked for."""
    if name not in _LAZY:
        raise AttributeError(f"module 'rangefetch' has no attribute '{name}'")
    return getattr(importlib.import_module(f"rangefetch.client.{_LAZY[name]}"), name)
