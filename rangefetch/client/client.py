"""The client: exactly the bytes asked for, of the version that it first saw, or an error."""

from __future__ import annotations

import io
import os
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from operator import methodcaller
from time import monotonic
from typing import TYPE_CHECKING, Any

from rangefetch.client.channel import Channel
from rangefetch.client.control import ControlClient
from rangefetch.client.direct import DirectReader
from rangefetch.client.fetcher import FRESH, MAX_BATCH, Fetcher, SeenVersion, checked_span
from rangefetch.client.file import File
from rangefetch.client.listing import Listed
from rangefetch.client.plans import Plan, Read
from rangefetch.client.reader import Buffer, writable_bytes
from rangefetch.errors import Unavailable
from rangefetch.protocol import routes, sockets

if TYPE_CHECKING:
    from datetime import datetime
    from typing import Self

    from numpy.typing import DTypeLike

    from rangefetch.client.arrays import Array
    from rangefetch.client.tars import Tar

_STEP = 1024 * 1024
_ONE_READ = 64 * 1024 * 1024  # A longer read is streamed, so that its bytes are not held twice.


def _in_steps(url: str, offset: int, length: int) -> list[Read]:
    steps = range(offset, offset + max(length, 1), routes.MAX_BATCH_RANGE)
    return [(url, at, min(routes.MAX_BATCH_RANGE, offset + length - at)) for at in steps]


def _may_be_mended(error: Unavailable, offset: int, length: int) -> bool:
    """The daemon cannot take back the start of a long reply that fails its digest, so that is asked for again."""
    return error.reason == "checksum" and not offset and length > _STEP


@dataclass(frozen=True, slots=True)
class ObjectVersion:
    """One version of an object. It can be stored, and used with another client of the same daemon."""

    url: str
    name: str
    size: int
    modified: float
    """In seconds since 1970, or 0 if the origin does not say."""
    fresh_for: float = field(default=0.0, compare=False)
    """The seconds for which it could count as current when it was looked up."""

    @classmethod
    def from_reply(cls, url: str, headers: dict[str, str]) -> ObjectVersion:
        from email.utils import parsedate_to_datetime

        modified = parsedate_to_datetime(headers["last-modified"]).timestamp()
        return cls(url, headers["etag"].strip('"'), int(headers["content-length"]), modified, float(headers[FRESH]))


class Client:
    """Reads through the daemon on `socket`, or else RANGEFETCH_SOCKET, or else the default one.

    It may be shared by threads, inherited through fork, and pickled.
    """

    def __init__(self, socket: str | os.PathLike[str] | None = None) -> None:
        self._direct = self._new_reader(sockets.socket_path(socket))
        self._channel = self._direct.channel
        self.control = ControlClient(self._channel)
        self._fetcher = Fetcher(self._channel, self.control, self._direct)
        self._seen = self._fetcher.seen

    def _new_reader(self, path: str) -> DirectReader:
        return DirectReader(Channel(path))

    def read(self, url: str, offset: int, length: int) -> bytes:
        """Exactly `length` bytes from `offset` on."""
        if type(offset) is not int or type(length) is not int:
            offset, length = checked_span(url, offset, length)
        seen = self._seen.get(url)
        if (
            seen is not None
            and 0 <= offset < offset + length <= seen.size
            and length <= seen.most_direct
            and length <= _ONE_READ
            and monotonic() < seen.fresh_until
        ):
            data = self._direct.read(seen.version_id, offset, length)
            if data is not None:
                return data
        offset, length = checked_span(url, offset, length)
        try:
            return self._read(url, offset, length)
        except Unavailable as error:
            if not _may_be_mended(error, offset, length):
                raise
        return self._read(url, offset, length)

    def _read(self, url: str, offset: int, length: int) -> bytes:
        if length <= _ONE_READ:
            return b"".join(self._fetcher.span(url, offset, length, methodcaller("read", length)))
        whole = io.BytesIO()
        whole.writelines(self.stream(url, offset, length))
        return whole.getvalue()

    def read_into(self, url: str, offset: int, buffer: Buffer) -> None:
        """As `read`, filling all of a writable, contiguous buffer. After an error it may hold anything."""
        view = writable_bytes(buffer)
        offset, length = checked_span(url, offset, len(view))
        seen = self._readable_directly(url, offset, length)
        done = self._direct.read_into(seen.version_id, offset, view) if seen else 0
        if seen and done == length:
            return
        try:
            return self._fetch_into(url, offset, view, done)
        except Unavailable as error:
            if not _may_be_mended(error, offset, length):
                raise
        self._fetch_into(url, offset, view, 0)

    def _fetch_into(self, url: str, offset: int, view: memoryview, done: int) -> None:
        for _ in self._fetcher.span(url, offset + done, len(view) - done, lambda reply: reply.read_into(view), done):
            pass

    def read_many(self, ranges: Iterable[Read]) -> list[bytes]:
        """The bytes of each `(url, offset, length)`, in order. What is not cached is fetched together."""
        results: list[bytes] = []
        missing: list[tuple[int, str, int, int]] = []
        for index, (url, offset, length) in enumerate(ranges):
            offset, length = checked_span(url, offset, length)
            data = self._cached(url, offset, length)
            if data is None and length > MAX_BATCH:
                data = self.read(url, offset, length)
            elif data is None:
                missing += [(index, *step) for step in _in_steps(url, offset, length)]
            results.append(data or b"")
        pieces: dict[int, list[bytes]] = {}
        for (index, *_), piece in zip(
            missing, self._fetcher.spans([item[1:] for item in missing], self._seen), strict=True
        ):
            pieces.setdefault(index, []).append(piece)
        for index, url, offset, _ in missing:
            if index in pieces:
                steps, results[index] = len(pieces[index]), b"".join(pieces.pop(index))
                if steps > 1 and len(results[index]) > self._seen[url].most_direct:  # No one reply had all of it.
                    results[index] = self.read(url, offset, len(results[index]))
        return results

    def size(self, url: str) -> int:
        """The object's size in bytes."""
        return self._fetcher.seen_or_ask(url).size

    def version(self, url: str) -> str:
        """The name of the version that this client reads. It is safe as a file name."""
        return self._fetcher.seen_or_ask(url).version_id

    def modified(self, url: str) -> datetime:
        """When that version was stored, in UTC. It is the start of 1970 if the origin does not say."""
        from email.utils import parsedate_to_datetime

        seen = self._fetcher.seen_or_ask(url)
        for attempt in self._channel.tries():
            with attempt:
                reply = attempt.send(
                    "HEAD", seen.route, f'If-Match: "{seen.version_id}"\r\n', about=seen.version_id
                ).expect(200)
                return parsedate_to_datetime(reply.headers["last-modified"])
        raise AssertionError

    def current(self, url: str) -> ObjectVersion:
        """The version that a new reader would get. The one that `read` keeps to is not affected."""
        return ObjectVersion.from_reply(url, self._fetcher.head(url))

    def read_version(self, version: ObjectVersion, offset: int, length: int) -> bytes:
        """As `read`, of this version. The daemon fetches nothing ahead of it."""
        offset, length = checked_span(version.url, offset, length)
        if offset + length <= version.size and (data := length and self._direct.read(version.name, offset, length)):
            return data
        seen = {version.url: SeenVersion(self._channel.route(version.url), version.name, version.size)}
        return b"".join(self._fetcher.spans(_in_steps(version.url, offset, length), seen))

    def read_cached(self, version: ObjectVersion, offset: int, length: int) -> bytes | None:
        """As `read_version`, but None unless that needs no wait for the daemon or the disk."""
        if not 0 <= offset < offset + length <= version.size:
            return None
        return self._direct.read(version.name, offset, length, at_once=True)

    def stream(self, url: str, offset: int, length: int, *, verify: bool = True) -> Iterator[bytes]:
        """A span in pieces, in bounded memory. Without `verify`, the caller compares a whole object's digests."""
        offset, length = checked_span(url, offset, length)
        end = offset + length
        if url in self._seen:
            self._fetcher.check_inside(url, offset, length)
        start, direct = offset, not verify or (url in self._seen and length <= self._seen[url].most_direct)
        while (
            direct and offset < end and (data := self._cached(url, offset, min(_STEP - offset % _STEP, end - offset)))
        ):
            yield data
            offset += len(data)
        yield from self._fetcher.span(url, offset, end - offset, methodcaller("read", _STEP), offset - start, verify)

    def listing(self, prefix: str, recursive: bool = False) -> Iterator[Listed]:
        """The objects and folders whose URLs begin with `prefix`."""
        return (Listed(url, size) for url, size, _ in self.control.entries(prefix, recursive))

    def open(self, url: str) -> File:
        """The object as a seekable binary file, whose reads are short only at its end."""
        return File(self, url)

    def array(self, url: str, dtype: DTypeLike | None = None) -> Array:
        """A `.npy` file, or a headerless one of `dtype`, that gives NumPy arrays when sliced."""
        from rangefetch.client.arrays import Array

        return Array(self, url, dtype)

    def tar(self, url: str) -> Tar:
        """An uncompressed tar, whose members can be read by name."""
        from rangefetch.client.indexes import index_of
        from rangefetch.client.tars import Tar

        return Tar(self, url, index_of(self, self.control, url))

    def prefetch(self, ranges: Iterable[Read]) -> Plan:
        """Say what will be read, in order. The daemon keeps a window ahead of the reader."""
        return Plan(self.control, ranges)

    def close(self) -> None:
        """Close its connections and files. The client can still be used."""
        self._direct.close()
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"rangefetch.Client({self._channel.path!r})"

    def __getstate__(self) -> dict[str, Any]:
        versions = {url: (seen.version_id, seen.size) for url, seen in self._seen.copy().items()}
        return {"socket": self._channel.path, "hello": self._channel.hello or {}, "versions": versions}

    def __setstate__(self, state: dict[str, Any]) -> None:
        Client.__init__(self, state["socket"])
        self._channel.hello = state["hello"]
        self._seen |= {
            url: SeenVersion(self._channel.route(url), *version) for url, version in state["versions"].items()
        }

    def _readable_directly(self, url: str, offset: int, length: int) -> SeenVersion | None:
        seen = self._seen.get(url)
        if seen is None or offset + length > seen.size or length > seen.most_direct or monotonic() >= seen.fresh_until:
            return None
        return seen

    def _cached(self, url: str, offset: int, length: int) -> bytes | None:
        if (seen := self._readable_directly(url, offset, length)) is None:
            return None
        return self._direct.read(seen.version_id, offset, length) if length else b""


class SharingClient(Client):
    """Keeps to its own versions, but shares connections and open files with the others of its class.

    A mixture of a few dozen datasets would otherwise use up a process's descriptors.
    """

    def _new_reader(self, path: str) -> DirectReader:
        return _shared.get(path) or _shared.setdefault(path, super()._new_reader(path))


_shared = weakref.WeakValueDictionary[str, DirectReader]()
