"""The calls to the daemon that only a mount makes."""

from rangefetch.client.client import Client, ObjectVersion
from rangefetch.protocol import header


class MountClient(Client):
    def current_with(self, url: str, length: int) -> ObjectVersion:
        """As `current`, once its first bytes have been fetched too."""
        return ObjectVersion.from_reply(url, self._fetcher.head(url, f"{header.WANTED}: bytes=0-{length - 1}\r\n"))

    def have_fetched(self, version: ObjectVersion, start: int, end: int, *, ahead: bool) -> bool:
        """Wait until the daemon has a span. False if the cache has not taken all of it."""
        name = header.AHEAD if ahead else header.WANTED
        asking = f'If-Match: "{version.name}"\r\n{name}: bytes={start}-{end - 1}\r\n'
        return self._fetcher.head(version.url, asking, version.name)[name.lower()] == "1"

    def ensure_cached(self, version: ObjectVersion, start: int, end: int) -> bool:
        """As `have_fetched`, for no reader. The daemon is not asked for a span whose ends and middle are there."""
        is_there = all(self.read_stored(version, at, 1) for at in (start, (start + end) // 2, end - 1))
        return is_there or self.have_fetched(version, start, end, ahead=True)

    def fill_cached(self, version: ObjectVersion, offset: int, view: memoryview) -> bool:
        """As `read_cached`, into the caller's memory."""
        return self._direct.read_into(version.name, offset, view, at_once=True) == len(view)

    def read_stored(self, version: ObjectVersion, offset: int, length: int) -> bytes | None:
        """As `read_cached`, but it waits for the disk."""
        return self._direct.read(version.name, offset, length)
