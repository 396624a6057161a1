"""The daemon's control routes, as typed calls. They serve rangefetch's own commands, and may change."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from functools import partial
from http import HTTPStatus
from typing import cast
from urllib.parse import unquote

from rangefetch import schemes, urls
from rangefetch.client import notices
from rangefetch.client.channel import Channel
from rangefetch.client.connection import DaemonConnection, OtherProtocol, require_our_protocol
from rangefetch.errors import Denied, Error, NotFound, Unavailable, printable
from rangefetch.protocol import codes, messages, routes
from rangefetch.protocol.lock import LockedFile
from rangefetch.protocol.messages import DaemonStatus, JobInfo, VersionInfo
from rangefetch.protocol.pieces import Piece

_VERIFY_AT_ONCE = 256 * 1024 * 1024
_ABANDON_TIMEOUT = 2.0
_HELLO_TIMEOUT = 15.0


class NoDaemon(Unavailable):
    """Nothing listens on the socket."""


class NoSuchJob(NotFound):
    """The daemon has no job or plan with this id. A restart loses every plan."""


class ControlClient:
    def __init__(self, channel: Channel) -> None:
        self._channel = channel

    def status(self) -> DaemonStatus:
        return cast(DaemonStatus, self._channel.call("GET", routes.STATUS))

    def differences(
        self, asked: Mapping[str, Mapping[str, str]], exactly: Sequence[str], ignored: Sequence[str]
    ) -> list[str]:
        """As `store_settings.differences`, against the daemon's own."""
        body = {"asked": asked, "exactly": exactly, "ignored": ignored}
        return cast(list[str], self._channel.call("POST", routes.DIFFERENCES, body))

    @property
    def secret_step(self) -> str:
        """What a TCP address needs before its route. It is empty except where peers cannot be identified."""
        return f"/~{key}" if (key := self._channel.greeting()["key"]) else ""

    def reload(self) -> messages.ReloadInfo:
        return cast(messages.ReloadInfo, self._channel.call("POST", routes.RELOAD))

    def settings(self) -> list[tuple[str, str, str]]:
        """As `config_view.rows`."""
        return [(name, place, value) for name, place, value in self._channel.call("GET", routes.SETTINGS)]

    def versions(
        self,
        ask: messages.VersionQuestion,
        files: Sequence[str] | Sequence[LockedFile],
        *,
        max_age: float = 0.0,
        read_at: Sequence[str] = (),
    ) -> list[VersionInfo]:
        """At most `routes.MAX_VERSIONS`. `server/versions.py` explains the questions.

        `read_at` has each file's URL where that is not the lock's, which lacks a signature.
        """
        named = read_at or [file if isinstance(file, str) else file.url for file in files]
        rows = [file.to_json() for file in files if not isinstance(file, str)]
        body = {"ask": ask, "urls": named, "locked": rows, "max_age": max_age}
        return cast(list[VersionInfo], self._channel.call("POST", routes.VERSIONS, body))

    @property
    def offline(self) -> bool:
        return self._channel.greeting()["offline"]

    def discard(self, named: Sequence[str], pin: str | None = None) -> None:
        """Take objects out of a pin and the cache."""
        if named:
            self._channel.call("POST", routes.DISCARD, {"urls": named, "pin": pin})

    def require_digests(
        self,
        url: str,
        version: str,
        listed: Sequence[tuple[str, str]] = (),
        *,
        if_cached: bool = False,
        again: bool = False,
    ) -> bool:
        """Raises unless the version matches. True if it had to be fetched again. `ClientRoutes.verify` has the rest."""
        body = {"route": self._channel.route(url), "etag": version, "listed": listed}
        return bool(
            self._channel.call("POST", routes.VERIFY, body | {"if_cached": if_cached, "again": again})["refetched"]
        )

    def entries(self, prefix: str, recursive: bool) -> Iterator[tuple[str, int | None, float]]:
        """As `Client.listing`, with the time at which each object was stored."""
        token = None
        while True:
            page = self._channel.call("POST", routes.LIST, {"prefix": prefix, "recursive": recursive, "token": token})
            for name, why in page["left_out"]:
                notices.say(f"{name} is left out of the listing: {why}")
            yield from page["entries"]
            if not (token := page["token"]):
                return

    def is_listed(self, url: str, within: float) -> bool:
        """Whether a store has an object of this very name. Raises Unavailable if it does not say so in time."""
        entries = self._channel.call("POST", routes.LIST, {"prefix": url}, within=within)["entries"]
        decode = str if schemes.of(url).name else unquote
        return any(decode(name) == decode(url) for name, size, _ in entries if size is not None)

    def is_cached(self, url: str) -> bool:
        """Whether the daemon can tell the object's version, with next to no time for its origin."""
        (answer,) = self._channel.call("POST", routes.VERSIONS, {"ask": "served", "urls": [url]}, within=0.1)
        return "error" not in answer

    def can_list(self, url: str) -> bool:
        name, found, _ = url.partition("://")
        if found and name.lower() not in urls.RESERVED and name in (hello := self._channel.greeting(name))["sources"]:
            return name in hello["listable"]
        return bool(found) and name.lower() in schemes.PUBLIC and schemes.of(name).listable

    def jobs(self) -> messages.JobList:
        return cast(messages.JobList, self._channel.call("GET", routes.JOBS))

    def create_job(self, request: messages.JobRequest) -> str:
        """The id of a new job or plan, which has no reads yet."""
        return self._job_call("POST", "", request)["id"]

    def add_reads(self, id: str, piece: Piece) -> JobInfo:
        return self._job_call("POST", f"/{id}/reads", piece.to_json())

    def job(self, id: str) -> JobInfo:
        return self._job_call("GET", f"/{id}")

    def cancel(self, id: str) -> JobInfo:
        return self._job_call("DELETE", f"/{id}")

    def abandon(self, id: str) -> None:
        """Cancel a job if it still exists, without waiting for a daemon that is away."""
        with closing(Channel(self._channel.path, timeout=_ABANDON_TIMEOUT)) as channel, suppress(NotFound, Unavailable):
            ControlClient(channel).cancel(id)

    def _job_call(self, method: str, path: str, body: object = None) -> JobInfo:
        try:
            return cast(JobInfo, self._channel.call(method, routes.JOBS + path, body))
        except NotFound as error:
            raise NoSuchJob(str(error)) from None

    def unpin(self, name: str) -> messages.PinInfo:
        return cast(messages.PinInfo, self._channel.call("POST", routes.UNPIN, {"name": name}))

    def cached(self, prefixes: Sequence[str]) -> list[messages.CachedObject]:
        objects = self._channel.call("POST", routes.CACHE_LS, {"prefixes": prefixes})["objects"]
        return sorted(objects, key=lambda found: found["url"])

    def remove(self, prefixes: Sequence[str]) -> messages.RemovalInfo:
        return cast(messages.RemovalInfo, self._channel.call("POST", routes.CACHE_RM, {"prefixes": prefixes}))

    def verify(self, objects: Sequence[messages.CachedObject]) -> Iterator[messages.VerificationInfo]:
        """Check their pages, a few objects in each request, so that none takes long."""
        etags, weight = [], 0
        for found in objects:
            etags.append(found["etag"])
            weight += found["on_disk"] + 256 * 1024
            if weight >= _VERIFY_AT_ONCE or found is objects[-1]:
                yield self._channel.call("POST", routes.CACHE_VERIFY, {"etags": etags})
                etags, weight = [], 0

    def claim_index(self, version: str, seconds: float) -> bytes | None:
        """A tar's stored index, once its builder has finished. With None, the caller has the lease to build it."""
        status: int = HTTPStatus.ACCEPTED
        while status == HTTPStatus.ACCEPTED:
            status, data = self._channel.exchange("POST", f"{routes.INDEXES}/{version}", str(seconds).encode())
        return data if status == HTTPStatus.OK else None

    def renew_index_lease(self, version: str, seconds: float) -> None:
        self._channel.exchange("PATCH", f"{routes.INDEXES}/{version}", str(seconds).encode())

    def end_index_lease(self, version: str, index: bytes | None) -> None:
        """Store the index, if one was built. A failure fails no read, because the lease expires by itself."""
        try:
            self._channel.exchange(
                "PUT" if index else "DELETE", f"{routes.INDEXES}/{version}", index or b"", check=True
            )
        except Error as error:
            if index:
                notices.warn(f"the daemon has not kept a tar's index, so other processes scan the tar again: {error}")


def error_in(answer: VersionInfo) -> Error | None:
    return codes.rebuild(answer["error"], answer["message"], answer["reason"]) if "error" in answer else None


def hello(socket: str | None) -> messages.Hello | None:
    """What the daemon says of itself, or None if none is running."""
    with closing(Channel(socket, timeout=_HELLO_TIMEOUT)) as channel:
        try:
            return channel.greeting()
        except OtherProtocol:
            raise
        except Unavailable:
            return None


def poll_status(path: str, timeout: float) -> DaemonStatus:
    """One try. It needs a timeout, because a supervisor's socket accepts even with no daemon behind it."""
    try:
        with closing(DaemonConnection(path, timeout, partial(notices.explain_silence, path))) as connection:
            body = connection.send("GET", routes.STATUS).body()
    except (FileNotFoundError, NotADirectoryError, ConnectionRefusedError):
        raise NoDaemon(f"no daemon is running at {printable(path)}. Start one with: rangefetch serve") from None
    except PermissionError:
        raise Denied(f"you may not use {printable(path)}. Its daemon can let you in with --group.") from None
    except Error:
        raise
    except OSError as error:
        raise Unavailable(f"the daemon at {printable(path)} does not answer: {error}") from None
    with suppress(ValueError):
        if isinstance(status := json.loads(body), dict) and "served_bytes" in status:
            require_our_protocol(status, path)
            return cast(DaemonStatus, status)
    raise Unavailable(f"what answers at {printable(path)} does not give a rangefetch daemon's status")
