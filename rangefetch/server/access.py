"""Who may read what, and with whose credentials. No I/O."""

import base64
import contextlib
import hmac
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

from rangefetch import schemes, urls
from rangefetch.config import Address, Settings
from rangefetch.forbidden import Forbidden
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.target import Target
from rangefetch.server.run import Run, RunData

ListenerKind = Literal["socket", "tcp", "metrics"]
Peer = Literal["owner", "trusted", "stranger", "unidentified"]
"""An owner is the user of the run whose listener it is, or root. A peer is unidentified only on a system that cannot
tell whose a loopback connection is."""

_HOST = re.compile(r"(?:\[([^\]]*)\]|([^:]*))(?::[0-9]*)?")


@dataclass(frozen=True)
class ListenerInfo:
    """What the access rules know of the listener that a request came in by, and of who connected to it."""

    kind: ListenerKind
    loopback: bool = True
    peer: Peer = "stranger"
    run: Run | None = None
    secure: bool = False

    @property
    def data(self) -> RunData | None:
        """What its run lets this peer read, beside what the daemon's settings do."""
        return self.run.data if self.run and self.peer == "owner" else None


def is_local_name(host: str) -> bool:
    match = _HOST.fullmatch(host.strip().lower())
    if match is None:
        return False
    name = (match[1] or match[2] or "").rstrip(".")
    return name.endswith(".localhost") or name == "0.0.0.0" or Address(name, 0).is_loopback


class Access:
    def __init__(self, settings: Settings, resolver: TargetResolver, key: str = "") -> None:
        """Whoever has the `key` may read as the daemon's own user does."""
        self._key = key
        self.configure(settings, resolver)

    def configure(self, settings: Settings, resolver: TargetResolver) -> None:
        self._settings = settings
        self._allow = tuple(resolver.expand(prefix) for prefix in settings.allow)
        self._prefixes = (
            *self._allow,
            *(one.sites[0].prefix for one in resolver.sources.values() if not one.sites[0].alias),
        )
        self._listed = bool(settings.allow or settings.sources)

    def screen(self, listener: ListenerInfo, headers: Mapping[str, str], proxied: bool, in_path: str = "") -> None:
        """Keep web pages out: a browser will send their requests to loopback, or rebind a name to it."""
        if listener.kind == "socket":
            return
        if "Origin" in headers or headers.get("Sec-Fetch-Site", "none").lower() not in ("none", "same-origin"):
            raise Forbidden("requests from web pages are refused", "web_page")
        foreign = listener.loopback and not proxied and not is_local_name(headers.get("Host", "localhost"))
        if foreign and not _has_any(self._settings.tokens, headers, in_path):
            raise Forbidden("the Host header must be localhost or a loopback address", "host")

    def admit(
        self, listener: ListenerInfo, headers: Mapping[str, str], in_path: str = "", *, child: bool = False
    ) -> ListenerInfo:
        """Raises unless the request may read. `in_path` is the secret that its path began with, if any.

        The peer in the result is no stranger.
        """
        tokens = self._settings.tokens
        if listener.run and listener.peer == "unidentified" and _has_any([listener.run.secret], headers, in_path):
            return replace(listener, peer="owner")
        if listener.kind != "tcp" or self._settings.open_reads or _has_any(tokens, headers, in_path):
            return _trusted(listener)
        if not listener.loopback or (child and tokens):
            raise Forbidden("this daemon needs its token: as a bearer, as the URL's password, or as /~TOKEN/", "token")
        if self._key and _has_any([self._key], headers, in_path):
            return _trusted(listener)
        if listener.peer == "stranger":
            raise Forbidden(
                "this port serves only the daemon's own user, root, its --group and holders of its token. "
                "For a daemon of your own, use `rangefetch run` and the address in RANGEFETCH_URL.",
                "user",
            )
        return listener

    def require_identified(self, listener: ListenerInfo, what: object) -> None:
        if listener.peer == "unidentified":
            raise Forbidden(
                f"{what}: this system cannot tell which user is asking. Use the address that `rangefetch url` prints "
                "while the daemon runs, or the token.",
                "user",
            )

    def may_control(self, listener: ListenerInfo, headers: Mapping[str, str]) -> None:
        if listener.kind != "socket" and not _has_any(self._settings.tokens, headers):
            raise Forbidden("this call needs the daemon's Unix socket, or its token", "control")

    def privilege(self, listener: ListenerInfo, target: Target) -> bool:
        """Whether the daemon's credentials may serve this read. Raises if nothing may."""
        if listener.kind == "socket":
            return True
        scheme, data = schemes.of(target.url), listener.data
        if data is not None and target in data:
            return True
        if target.source is not None or not scheme.anonymous:
            self.require_identified(listener, target)
        if target.source is not None or any(urls.is_under(target.url, prefix) for prefix in self._allow):
            return listener.peer != "unidentified"
        if self._listed if data is None else data.restricted:
            raise Forbidden(f"{target} is not under any --source or --allow prefix, so it is not served over TCP")
        if not scheme.anonymous:
            advice = "Give the run --data" if listener.run else "Start the daemon with --allow"
            raise Forbidden(
                f"{target}: others could use the daemon's credentials through a forwarded port, so TCP serves "
                f"{scheme.name.upper()} only when listed. "
                f"{advice} {urls.origin_of(target.url)}/, or use the Unix socket."
            )
        return False

    def require_some_of(self, listener: ListenerInfo, folder: Target) -> None:
        """Raises unless something in a bucket or a repository may be read."""
        prefixes = (*self._prefixes, *(listener.data.prefixes if listener.data else ()))
        if listener.peer == "unidentified" or not any(f"{one}/".startswith(folder.url) for one in prefixes):
            self.privilege(listener, folder)


def _trusted(listener: ListenerInfo) -> ListenerInfo:
    return listener if listener.peer in ("owner", "trusted") else replace(listener, peer="trusted")


def _has_any(secrets: Sequence[str], headers: Mapping[str, str], in_path: str = "") -> bool:
    if not secrets:
        return False
    offered = [in_path.encode(errors="replace")]
    for name in ("Authorization", "Proxy-Authorization"):
        scheme, _, value = headers.get(name, "").strip().partition(" ")
        given = value.strip().encode(errors="replace")
        if scheme.lower() == "basic":
            with contextlib.suppress(ValueError):
                given = base64.b64decode(given).partition(b":")[2]
        offered.append(given)
    return any(hmac.compare_digest(given, secret.encode()) for given in offered for secret in secrets)
