"""Local files and URLs behind one set of calls, which raise only rangefetch's errors."""

from __future__ import annotations

import contextlib
import os
import stat
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from rangefetch import sniff
from rangefetch.client.client import Client
from rangefetch.client.control import error_in
from rangefetch.client.listing import Listed, without_markers
from rangefetch.corpus.locations import is_remote, show
from rangefetch.digests import Digest
from rangefetch.errors import Denied, Error, Invalid, NotFound, ObjectChanged, Unavailable
from rangefetch.leftovers import is_leftover
from rangefetch.urls import WEB

if TYPE_CHECKING:
    from typing import Self

PIECE = 1 << 20
HTML_PAGE, LFS_POINTER, ERROR_REPLY, ERROR_TEXT = "HTML page", "Git LFS pointer", "XML error reply", "error message"

_NOT_DATA: dict[str | None, str] = {
    sniff.HTML: HTML_PAGE,
    sniff.LFS_POINTER: LFS_POINTER,
    sniff.XML_ERROR: ERROR_REPLY,
    sniff.ERROR_TEXT: ERROR_TEXT,
}
_LISTING_TIMEOUT = 3.0


class Store:
    """Calls `connect` when the first URL is touched, so that local files need no daemon. Thread-safe."""

    def __init__(
        self, connect: Callable[[], contextlib.AbstractContextManager[Client]], *, current: bool = False
    ) -> None:
        """With `current`, the origin confirms each cached file before its first use."""
        self.unconfirmed: set[str] = set()
        """The files whose cached versions were used because their origins did not answer."""
        self.left_out: dict[str, None] = {}
        """The leftovers that were found in folders, or matched by wildcards."""
        self.listed: dict[str, tuple[int, float]] | None = None
        """Given a dict, it keeps the size and the time of each file that a store lists."""
        self.has_listed = False
        """Whether the daemon was asked for a listing."""
        self._silent: set[str] = set()
        self.current, self._began = current, time.monotonic()
        self._confirmed: set[str] = set()
        self._connect = connect
        self._client: Client | None = None
        self._lock = threading.Lock()
        self._stack = contextlib.ExitStack()
        self._failed: dict[str, Error] = {}
        self._activity, self._files = "reading the corpus", 0

    def begin(self, activity: str) -> None:
        self._activity, self._files = activity, 0

    def describe(self) -> str:
        """The current activity, and how many files it has listed or sized, for a progress display."""
        return self._activity + (f", {self._files:,} files" if self._files > 1 else "")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self._stack.close()

    @property
    def client(self) -> Client:
        with self._lock:
            if self._client is None:
                self._client = self._stack.enter_context(self._connect())
            return self._client

    def _client_for(self, location: str) -> Client:
        client = self.client
        if self.current and location not in self._confirmed:
            (answer,) = client.control.versions("confirm", [location], max_age=time.monotonic() - self._began)
            if answer.get("confirmed") is False:  # An error will come again at its first use.
                self.unconfirmed.add(location)
            self._confirmed.add(location)
        return client

    def skip_confirming(self, locations: Iterable[str]) -> None:
        """For files whose versions a lock has chosen. Asking the origin could replace those versions."""
        self._confirmed.update(locations)

    def prepare(self, locations: Iterable[str]) -> None:
        """Connects now if any location is a URL, so that a failure is reported once and not for each file."""
        if any(map(is_remote, locations)):
            _ = self.client

    def size(self, location: str) -> int:
        try:
            return self._size(location)
        finally:
            self._files += 1

    def _size(self, location: str) -> int:
        if not is_remote(location):
            return _status(location).st_size
        if location in self._failed:  # Asking again could mean waiting out the deadline again.
            raise self._failed[location]
        client = self._client_for(location)
        try:
            return client.size(location)
        except Unavailable as error:
            self._failed[location] = error
            raise

    def version(self, location: str) -> str:
        """A safe file name that changes when the contents do."""
        if is_remote(location):
            return self._client_for(location).version(location)
        status = _status(location)
        return f"{status.st_ino:x}-{status.st_size:x}-{status.st_mtime_ns:x}"

    def read(self, location: str, offset: int, length: int) -> bytes:
        if is_remote(location):
            return self._client_for(location).read(location, offset, length) if length else b""
        return b"".join(self.stream(location, offset, length))

    def stream(self, location: str, offset: int, length: int, *, verify: bool = True) -> Iterator[bytes]:
        """Exactly these bytes, in pieces of any size. Without `verify`, the caller compares the file's `digests`."""
        if not length:
            return
        if is_remote(location):
            yield from self._client_for(location).stream(location, offset, length, verify=verify)
            return
        end = offset + length
        with _translated(location), open(location, "rb", buffering=0) as file:
            while offset < end:
                piece = os.pread(file.fileno(), min(PIECE, end - offset), offset)
                if not piece:
                    raise ObjectChanged(f"{show(location)} shrank to {offset} bytes while it was being read")
                offset += len(piece)
                yield piece

    def digests(self, location: str) -> list[Digest]:
        """The digests that the file's store and the daemon's lock give."""
        if not is_remote(location):
            return []
        version = self.version(location)
        (answer,) = self.client.control.versions("digests", [location])
        if error := error_in(answer):
            raise error
        if version not in answer["names"]:
            raise ObjectChanged(f"{show(location)}: it changed while it was being read. Run the command again.")
        return [(algorithm, value) for algorithm, value in answer["digests"]]

    def mend(self, location: str, listed: Sequence[Digest]) -> None:
        """After a remote file has failed a digest, have it fetched again. Raises unless it then matches."""
        self.client.control.require_digests(location, self.version(location), listed, again=True)

    def discard(self, locations: Iterable[str], pin: str | None = None) -> None:
        """Unpin and uncache files that have failed their digests."""
        if remote := [location for location in locations if is_remote(location)]:
            self.client.control.discard(remote, pin)

    def exists(self, location: str) -> bool:
        try:
            self.size(location)
        except NotFound:
            return False
        return True

    def is_listed(self, url: str) -> bool:
        """Whether a store has an object of this very name. The cache answers for a store that does not do so soon."""
        control, bucket = self.client.control, "/".join(url.split("/")[:3])
        if bucket not in self._silent:
            try:
                return control.is_listed(url, _LISTING_TIMEOUT)
            except Unavailable:
                self._silent.add(bucket)
        return control.is_cached(url)

    def has_optional(self, location: str) -> bool:
        """For a file that need not be there. A bucket that may not be listed answers 403 for a missing key."""
        try:
            return self.exists(location)
        except Denied:
            return False

    def can_list(self, location: str) -> bool:
        if location.partition("://")[0] in WEB:
            return False
        return not is_remote(location) or self.client.control.can_list(location)

    def check_source(self, url: str) -> None:
        """Raises Invalid unless the daemon knows the NAME in NAME://PATH."""
        try:
            self.size(url)
        except Error as error:
            if isinstance(error, Invalid):
                raise

    def data_files(self, folder: str) -> Iterator[str]:
        """The files under a folder, less what tools have left there."""
        folder = folder if folder.endswith("/") or not folder else f"{folder}/"
        entered: dict[str, str] = {}

        def is_new(location: str) -> bool:
            """Links may lead to one folder twice."""
            return is_data(location) and entered.setdefault(os.path.realpath(location), location) == location

        def is_data(location: str) -> bool:
            if leftover := is_leftover(location.split("/", (folder or "./").count("/"))[-1]):
                self.left_out[location] = None
            return not leftover

        return filter(is_data, self.walk(folder, enters=is_new))

    def walk(self, prefix: str, deep: bool = True, enters: Callable[[str], bool] = bool) -> Iterator[str]:
        """The files in a local folder, or those in a store whose URL has this prefix.

        If `deep`, those in further folders too. `enters` chooses among the local ones.
        """
        if is_remote(prefix):
            self.has_listed = True
            for entry in without_markers(self._listing(prefix, deep)):
                if entry.size is not None and not entry.url.endswith("/"):
                    self._files += 1
                    yield entry.url
            return

        def fail(error: OSError) -> None:
            raise error

        with _translated(prefix):
            for folder, folders, names in os.walk(prefix or ".", onerror=fail, followlinks=True):
                inner = ((name, os.path.join(folder, name)) for name in sorted(folders if deep else ()))
                folders[:] = [name for name, path in inner if not _is_cycle(path, prefix) and enters(path)]
                for name in sorted(names):
                    self._files += 1
                    yield os.path.join(folder, name)

    def _listing(self, prefix: str, deep: bool) -> Iterator[Listed]:
        for url, size, modified in self.client.control.entries(prefix, deep):
            if self.listed is not None and size is not None:
                self.listed[url] = size, modified
            yield Listed(url, size)


def saved_instead(head: bytes, name: str) -> str | None:
    """What a file holds in place of data, unless its name says that it should."""
    if name.lower().endswith((".html", ".htm", ".xml")):
        return None
    return _NOT_DATA.get(sniff.recognise(head.lstrip()))


def refusal(error: Error) -> str | None:
    """What the daemon was sent in place of data, if that is why it failed."""
    return _NOT_DATA.get(error.reason)


def _is_cycle(folder: str, top: str) -> bool:
    """Whether `folder` is a link to a folder that the walk from `top` has come through."""
    above = (path for path in Path(folder).parents if path.is_relative_to(top))
    return os.path.islink(folder) and any(path.samefile(folder) for path in above)


def _status(path: str) -> os.stat_result:
    with _translated(path):
        status = os.stat(path)
    if not stat.S_ISREG(status.st_mode):
        raise Unavailable(f"{show(path)} is not a regular file")
    return status


@contextlib.contextmanager
def _translated(path: str) -> Iterator[None]:
    try:
        yield
    except Error:
        raise
    except (FileNotFoundError, NotADirectoryError):
        raise NotFound(f"{show(path)}: no such file") from None
    except OSError as error:
        kind = Denied if isinstance(error, PermissionError) else Unavailable
        raise kind(f"{show(os.fsdecode(error.filename or path))}: {error.strerror}") from None
