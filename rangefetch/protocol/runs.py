"""What `rangefetch run` and the daemon exchange about a run. No I/O.

`run` posts a `RunOrder`. The daemon answers 101, and the connection is the run's link from then on. `run` sends the
descriptors that the order names. The daemon sends a line of JSON, a `RunUpdate`, twice a second. The run ends when
`run` shuts its side down. `run` keeps its own copy of each descriptor, and so can give them to a later daemon.
"""

import base64
from array import array
from collections.abc import Iterable
from typing import TypedDict

from xxhash import xxh3_64_intdigest

from rangefetch.protocol.lock import Listings
from rangefetch.protocol.messages import WaitInfo

PORTS = range(7470, 7500)
"""A run takes the first that is free, because loaders name their own caches after a URL."""
MAX_ORDER = 256 * 1024 * 1024


class RunOrder(TypedDict):
    name: str
    began: float
    secret: str  # Only the run's own processes have it.
    prefixes: list[str]  # Of the data.
    files: str  # The rest of the data, from `pack_files`.
    kinds: list[str]  # The schemes and the names of sources that the data's URLs begin with.
    restricted: bool  # Whether the run has --allow or --source, so that TCP serves nothing else.
    listings: Listings | None  # From its lock, if another run wrote that.
    descriptors: list[str]  # "socket" and "versions", and perhaps "tcp" and "lock".


class ReaderUpdate(TypedDict):
    pid: int | None  # None for the connections whose process was not found.
    program: str
    rank: int | None
    counts: dict[str, float]  # What has been added since the last update. `stats.charge` lists the names.


class RunUpdate(TypedDict):
    readers: list[ReaderUpdate]
    examples: dict[str, str]  # For some counts, the first URL or message that was counted.
    waits: list[WaitInfo]
    released: bool  # Whether the daemon takes no more connections, so that the run needs the next one.


def file_number(url: str) -> int:
    return xxh3_64_intdigest(url.encode(errors="surrogatepass"))


def pack_files(urls: Iterable[str]) -> str:
    """Eight bytes for each URL, sorted."""
    return base64.b64encode(array("Q", sorted(map(file_number, urls)))).decode()


def unpack_files(packed: str) -> "array[int]":
    return array("Q", base64.b64decode(packed))
