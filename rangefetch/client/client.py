"""The client: exactly the bytes asked for, of the version that it first saw, or an error."""

from __future__ import annotations

import io
import json
import operator
import os
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from time import monotonic
from typing import TYPE_CHECKING, Any

from rangefetch import urls
from rangefetch.client import notices
from rangefetch.client.channel import Channel
from rangefetch.client.connection import BadReply
from rangefetch.client.control import ControlClient
from rangefetch.client.direct import DirectReader
from rangefetch.client.file import File
from rangefetch.client.listing import Listed
from rangefetch.client.plans import Plan, Read
from rangefetch.errors import Invalid, NotFound, ObjectChanged, OutOfRange, Unavailable
from rangefetch.protocol import codes, header, routes
from rangefetch.ranges import MAX_OFFSET

if TYPE_CHECKING:
    from datetime import datetime
    from typing import Self

    from numpy.typing import DTypeLike

    from rangefetch.client.arrays import Array
    from rangefetch.client.tars import Tar

_STEP = 1024 * 1024
_ONE_READ = 64 * 1024 * 1024  # A longer read is streamed, so that its bytes are not held twice.
_MAX_BATCH = 32 * 1024 * 1024
_FRESH, _UNVERIFIED = header.FRESH.lower(), header.UNVERIFIED.lower()


class IsBucket(Invalid, NotFound):
    """A URL names a bucket where an object is due."""


@dataclass(slots=True)
class _SeenVersion:
    route: str
    version_id: str
    size: int
    fresh_until: float = 0.0
    most_direct: int = 0
    """The longest span that may be read from the cache's files. A whole object may have a digest to compare."""


_Seen = dict[str, _SeenVersion]


def _checked_span(url: str, offset: int, length: int) -> tuple[int, int]:
    """The offset and length as Python's integers, because NumPy's would overflow in later arithmetic."""
    if not isinstance(url, str):
        raise TypeError(f"a URL must be a str, not {type(url).__name__}")
    offset, length = operator.index(offset), operator.index(length)
    if offset < 0 or length < 0:
        raise Invalid(f"{urls.redact(url)}: offset {offset} and length {length} must not be negative")
    if offset + length > MAX_OFFSET // 16:
        raise OutOfRange(f"{urls.redact(url)}: no object reaches byte {offset + length}")
    return offset, length


def _in_steps(url: str, offset: int, length: int) -> list[Read]:
    steps = range(offset, offset + max(length, 1), routes.MAX_BATCH_RANGE)
    return [(url, at, min(routes.MAX_BATCH_RANGE, offset + length - at)) for at in steps]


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


class Client:
    """Reads through the daemon on `socket`, or else RANGEFETCH_SOCKET, or else the default one.

    It may be shared by threads, inherited through fork, and pickled.
    """

    def __init__(self, socket: str | os.PathLike[str] | None = None) -> None:
        self._channel = Channel(socket)
        self.control = ControlClient(self._channel)
        self._direct = DirectReader(self._channel)
        self._seen: dict[str, _SeenVersion] = {}

    def read(self, url: str, offset: int, length: int) -> bytes:
        """Exactly `length` bytes from `offset` on."""
        if type(offset) is not int or type(length) is not int:
            offset, length = _checked_span(url, offset, length)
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
        offset, length = _checked_span(url, offset, length)
        try:
            return self._read(url, offset, length)
        except Unavailable as error:  # The daemon cannot take back the start of a long reply, so we ask again.
            if error.reason != "checksum" or offset or length <= _STEP:
                raise
        return self._read(url, offset, length)

    def _read(self, url: str, offset: int, length: int) -> bytes:
        if length <= _ONE_READ:
            return b"".join(self._fetch(url, offset, length, length))
        whole = io.BytesIO()
        whole.writelines(self.stream(url, offset, length))
        return whole.getvalue()

    def read_many(self, ranges: Iterable[Read]) -> list[bytes]:
        """The bytes of each `(url, offset, length)`, in order. What is not cached is fetched together."""
        results: list[bytes] = []
        missing: list[tuple[int, str, int, int]] = []
        for index, (url, offset, length) in enumerate(ranges):
            offset, length = _checked_span(url, offset, length)
            data = self._cached(url, offset, length)
            if data is None and length > _MAX_BATCH:
                data = self.read(url, offset, length)
            elif data is None:
                missing += [(index, *step) for step in _in_steps(url, offset, length)]
            results.append(data or b"")
        pieces: dict[int, list[bytes]] = {}
        for (index, *_), piece in zip(
            missing, self._fetch_many([item[1:] for item in missing], self._seen), strict=True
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
        return self._seen_or_ask(url).size

    def version(self, url: str) -> str:
        """The name of the version that this client reads. It is safe as a file name."""
        return self._seen_or_ask(url).version_id

    def modified(self, url: str) -> datetime:
        """When that version was stored, in UTC. It is the start of 1970 if the origin does not say."""
        from email.utils import parsedate_to_datetime

        seen = self._seen_or_ask(url)
        for attempt in self._channel.tries():
            with attempt:
                reply = attempt.send("HEAD", seen.route, f'If-Match: "{seen.version_id}"\r\n').expect(200)
                return parsedate_to_datetime(reply.headers["last-modified"])
        raise AssertionError

    def current(self, url: str) -> ObjectVersion:
        """The version that a new reader would get. The one that `read` keeps to is not affected."""
        from email.utils import parsedate_to_datetime

        headers = self._head(url)
        modified = parsedate_to_datetime(headers["last-modified"]).timestamp()
        size, fresh_for = int(headers["content-length"]), float(headers[_FRESH])
        return ObjectVersion(url, headers["etag"].strip('"'), size, modified, fresh_for)

    def read_version(self, version: ObjectVersion, offset: int, length: int) -> bytes:
        """As `read`, of this version. The daemon fetches nothing ahead of it."""
        offset, length = _checked_span(version.url, offset, length)
        if offset + length <= version.size and (data := length and self._direct.read(version.name, offset, length)):
            return data
        seen = {version.url: _SeenVersion(self._channel.route(version.url), version.name, version.size)}
        return b"".join(self._fetch_many(_in_steps(version.url, offset, length), seen))

    def read_cached(self, version: ObjectVersion, offset: int, length: int) -> bytes | None:
        """As `read_version`, but None unless that needs no wait for the daemon or the disk."""
        if not 0 <= offset < offset + length <= version.size:
            return None
        return self._direct.read(version.name, offset, length, at_once=True)

    def stream(self, url: str, offset: int, length: int, *, verify: bool = True) -> Iterator[bytes]:
        """A span in pieces, in bounded memory. Without `verify`, the caller compares a whole object's digests."""
        offset, length = _checked_span(url, offset, length)
        end = offset + length
        if url in self._seen:
            self._check_inside(url, offset, length)
        start, direct = offset, not verify or (url in self._seen and length <= self._seen[url].most_direct)
        while (
            direct and offset < end and (data := self._cached(url, offset, min(_STEP - offset % _STEP, end - offset)))
        ):
            yield data
            offset += len(data)
        yield from self._fetch(url, offset, end - offset, _STEP, offset - start, verify)

    def listing(self, prefix: str, recursive: bool = False) -> Iterator[Listed]:
        """The objects and folders whose URLs begin with `prefix`."""
        token = None
        while True:
            page = self._channel.call("POST", routes.LIST, {"prefix": prefix, "recursive": recursive, "token": token})
            for name, why in page["left_out"]:
                notices.say(f"{name} is left out of the listing: {why}")
            yield from (Listed(*entry) for entry in page["entries"])
            if not (token := page["token"]):
                return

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
        self._seen = {
            url: _SeenVersion(self._channel.route(url), *version) for url, version in state["versions"].items()
        }

    def _cached(self, url: str, offset: int, length: int) -> bytes | None:
        seen = self._seen.get(url)
        if seen is None or offset + length > seen.size or length > seen.most_direct or monotonic() >= seen.fresh_until:
            return None
        return self._direct.read(seen.version_id, offset, length) if length else b""

    def _seen_or_ask(self, url: str) -> _SeenVersion:
        if (seen := self._seen.get(url)) is not None:
            return seen
        headers = self._head(url)
        return self._remember(
            url, headers["etag"], int(headers["content-length"]), headers[_FRESH], headers[_UNVERIFIED]
        )

    def _head(self, url: str) -> dict[str, str]:
        _checked_span(url, 0, 0)
        for attempt in self._channel.tries():
            with attempt:
                headers = attempt.send("HEAD", self._channel.route(url)).expect(200).headers
                if "etag" not in headers:  # The S3 routes answer a HEAD of a bucket with 200.
                    raise IsBucket(f"{urls.redact(url)} is a bucket. Name an object in it.")
                return headers
        raise AssertionError

    def _remember(
        self,
        url: str,
        version_id: str,
        size: int,
        fresh_for: float | str,
        unverified: int | str,
        known: _Seen | None = None,
    ) -> _SeenVersion:
        version_id, known = version_id.strip('"'), self._seen if known is None else known
        seen = known.get(url) or known.setdefault(url, _SeenVersion(self._channel.route(url), version_id, size))
        if seen.version_id != version_id:
            raise ObjectChanged(f"{urls.redact(url)}: it has changed since this client first saw it.")
        seen.fresh_until, seen.most_direct = monotonic() + float(fresh_for), size - int(unverified)
        return seen

    def _check_inside(self, url: str, offset: int, length: int) -> None:
        if offset + length > (size := (self._seen.get(url) or self._seen_or_ask(url)).size):
            asked = f"{length} bytes from offset {offset} were asked for"
            raise OutOfRange(f"{urls.redact(url)}: {asked}, but the object has {size} bytes")

    def _fetch(
        self, url: str, offset: int, length: int, step: int, done: int = 0, verify: bool = True
    ) -> Iterator[bytes]:
        """A span from the daemon, resumed wherever the connection breaks. The caller has `done` bytes before it."""
        if url in self._seen or not length:
            self._check_inside(url, offset, length)
        self._direct.catch_up()
        start, end, cut_after = offset - done, offset + length, 0.0
        for attempt in self._channel.tries() if length else ():
            with attempt:
                seen = self._seen.get(url)
                headers = f"Range: bytes={offset}-{end - 1}\r\n" + (
                    f'If-Match: "{seen.version_id}"\r\n' if seen else ""
                )
                if not verify:
                    headers += f"{header.COMPARES}: 1\r\n"
                if cut_after >= self._channel.deadline * 0.9 > 0:
                    # The daemon broke the body off because it gave up. Ask again only to learn why.
                    headers += f"{header.DEADLINE}: 1\r\n"
                reply = attempt.send("GET", seen.route if seen else self._channel.route(url), headers).expect(206)
                said = reply.headers
                span, _, total = said.get("content-range", "").partition("/")
                if not total.isdecimal():
                    raise BadReply("its reply has no usable Content-Range")
                seen = self._remember(url, said["etag"], int(total), said[_FRESH], said[_UNVERIFIED])
                in_parts = verify and offset > start and end - start > seen.most_direct
                self._check_inside(url, offset, end - offset)
                if span != f"bytes {offset}-{end - 1}" or reply.left != end - offset:
                    raise BadReply("it answered with another range")
                while offset < end:
                    began = monotonic()
                    try:
                        data = reply.read(step)
                    finally:
                        cut_after = max(cut_after, monotonic() - began) if reply.left else 0.0
                    offset += len(data)
                    attempt.progressed()
                    if in_parts and offset == end and self.control.require_digests(url, seen.version_id, again=True):
                        raise Unavailable(f"{urls.redact(url)}: it failed its digest. Read it again.").because(
                            "checksum"
                        )
                    yield data
                return

    def _fetch_many(self, ranges: list[Read], known: _Seen) -> Iterator[bytes]:
        done, retried = 0, set()
        while done < len(ranges):
            self._direct.catch_up()
            for attempt in self._channel.tries():
                with attempt:
                    batch = self._batch(ranges[done : done + routes.MAX_BATCH_RANGES], known)
                    # The daemon writes each range as one chunk: a line of JSON, and then the bytes.
                    for chunk in attempt.send("POST", routes.READ, body=batch).expect(200).chunks():
                        line, _, data = chunk.partition(b"\n")
                        facts, (url, _, length) = json.loads(line), ranges[done]
                        if "error" in facts:
                            error = codes.rebuild(facts["error"], facts["message"], facts["reason"])
                            if not isinstance(error, ObjectChanged) or url in known or url in retried:
                                raise error
                            retried.add(url)  # This client never saw the old version, so it may have the new one.
                            break
                        if len(data) != length:
                            raise BadReply("it answered with another range")
                        self._remember(url, facts["etag"], facts["size"], facts["fresh"], facts["unverified"], known)
                        done += 1
                        attempt.progressed()
                        yield data
                    break

    def _batch(self, ranges: list[Read], known: _Seen) -> bytes:
        """The body of a request for as many of these ranges as fit in one."""
        rows, weight = [], 0
        for url, offset, length in ranges:
            if (weight := weight + length + len(url)) > _MAX_BATCH // 2:
                break
            seen = known.get(url)
            rows.append(
                (seen.route, offset, length, seen.version_id)
                if seen
                else (self._channel.route(url), offset, length, None)
            )
        return json.dumps({"ranges": rows}).encode()
