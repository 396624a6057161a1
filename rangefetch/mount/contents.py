"""The bytes of a mount's files: from the cache at once, or else with a wait."""

import mmap

from rangefetch.client.client import ObjectVersion
from rangefetch.mount import wire
from rangefetch.mount.client import MountClient
from rangefetch.ranges import PAGE, SMALL_OBJECT, page_ceil, page_floor

_MOST_PAGES = 256  # One for each reader that is between two faults is enough.
_LONG = 8 * PAGE
_OF_WEIGHTS = 1024 * 1024  # Nobody reads a part of a tensor.


class Contents:
    def __init__(self, client: MountClient) -> None:
        self._client = client
        self._pages: dict[tuple[str, int], bytes] = {}
        """The latest single pages of the cache, each of which the kernel asks for in four parts."""
        self._memory = memoryview(mmap.mmap(-1, wire.MAX_READ, mmap.MAP_PRIVATE))

    def read_now(self, version: ObjectVersion, offset: int, end: int) -> bytes | memoryview | None:
        """For one thread, whose next call overwrites the result."""
        start = offset - offset % PAGE
        if end - start > PAGE:
            return view if self._client.fill_cached(version, offset, view := self._memory[: end - offset]) else None
        if (page := self._pages.get((version.name, start))) is None:
            if (page := self._client.read_cached(version, start, min(PAGE, version.size - start))) is None:
                return None
            self._keep(version, start, page)
        return memoryview(page)[offset - start : end - start]

    def _keep(self, version: ObjectVersion, start: int, page: bytes) -> None:
        if len(self._pages) >= _MOST_PAGES:
            self._pages = {}
        self._pages[version.name, start] = page

    def read(self, version: ObjectVersion, offset: int, end: int, are_weights: bool) -> memoryview:
        """It waits as long as the client does. A miss fetches all of a small file, and a block of weights."""
        start, stop = page_floor(offset), min(page_ceil(end), version.size)
        block = _OF_WEIGHTS if are_weights else SMALL_OBJECT if version.size < SMALL_OBJECT else PAGE
        first, last, data = start - start % block, min(stop + -stop % block, version.size), None
        by_the_files = (first, last) != (start, stop) or stop - start >= _LONG  # Bytes cost more on the socket.
        if by_the_files and (data := self._client.read_stored(version, start, stop - start)) is None:
            self._client.have_fetched(version, first, last, ahead=False)
        data = data or self._client.read_version(version, start, stop - start)
        if len(data) <= PAGE:
            self._keep(version, start, data)
        return memoryview(data)[offset - start : end - start]
