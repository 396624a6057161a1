"""Cached ranges from web servers and object stores: exactly the origin's bytes, or an error that names the cause."""

from typing import TYPE_CHECKING, Any

from rangefetch import lazy, release
from rangefetch.client.client import Client
from rangefetch.errors import Denied, Error, Invalid, NotFound, ObjectChanged, OutOfRange, Unavailable

if TYPE_CHECKING:
    from rangefetch.datasets.batch_sampler import BatchSampler
    from rangefetch.datasets.mixture import Mixture
    from rangefetch.datasets.tars import TarDataset
    from rangefetch.datasets.tokens import TokenDataset
    from rangefetch.datasets.wids import WidsFiles

__version__ = release.VERSION

__all__ = [
    "BatchSampler",
    "Client",
    "Denied",
    "Error",
    "Invalid",
    "Mixture",
    "NotFound",
    "ObjectChanged",
    "OutOfRange",
    "TarDataset",
    "TokenDataset",
    "Unavailable",
    "WidsFiles",
]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module 'rangefetch' has no attribute '{name}'")
    return getattr(lazy, name)
