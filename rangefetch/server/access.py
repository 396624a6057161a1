"""Who may read what, and with whose credentials. No I/O."""

import base64
import contextlib
import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from rangefetch import schemes, urls
from rangefetch.config import Address, Settings
from rangefetch.forbidden import Forbidden
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.target import Target

ListenerKind = Literal["socket", "tcp", "metrics"]

_HOST = re.compile(r"(?:\[([^\]]*)\]|([^:]*))(?::[0-9]*)?")


@dataclass(frozen=True)
class ListenerInfo:
    """What the access rules know of the listener that a request came in by."""

    kind: ListenerKind
    loopback: bool = True


def is_local_name(host: str) -> bool:
    match = _HOST.fullmatch(host.strip().lower())
    if match is None:
        return False
    name = (match[1] or match[2] or "").rstrip(".")
    return name.endswith(".localhost") or name == "0.0.0.0" or Address(name, 0).is_loopback


class Access:
    def __init__(self, settings: Settings, resolver: TargetResolver) -> None:
        self.configure(settings, resolver)

    def configure(self, settings: Settings, resolver: TargetResolver) -> None:
        self._settings = settings
        self._allow = tuple(resolver.expand(prefix) for prefix in settings.allow)
        self._prefixes = (
            *self._allow,
            *(one.sites[0].prefix for one in resolver.sources.values() if not one.sites[0].alias),
        )
        self._listed = bool(settings.allow or settings.sources)

    def screen(self, listener: ListenerInfo, headers: Mapping[str, str], proxied: bool) -> None:
        """Keep web pages out: a browser will send their requests to loopback, or rebind a name to it."""
        if listener.kind == "socket":
            return
        if "Origin" in headers or headers.get("Sec-Fetch-Site", "none").lower() not in ("none", "same-origin"):
            raise Forbidden("requests from web pages are refused", "web_page")
        foreign = listener.loopback and not proxied and not is_local_name(headers.get("Host", "localhost"))
        if foreign and not self._has_token(headers):
            raise Forbidden("the Host header must be localhost or a loopback address", "host")

    def may_read(self, listener: ListenerInfo, headers: Mapping[str, str], *, child: bool = False) -> None:
        guarded = not listener.loopback or (child and bool(self._settings.tokens))
        if listener.kind == "tcp" and guarded and not self._settings.open_reads and not self._has_token(headers):
            raise Forbidden("this daemon needs its token, as a bearer or as the password in the URL", "token")

    def may_control(self, listener: ListenerInfo, headers: Mapping[str, str]) -> None:
        if listener.kind != "socket" and not self._has_token(headers):
            raise Forbidden("this call needs the daemon's Unix socket, or its token", "control")

    def _has_token(self, headers: Mapping[str, str]) -> bool:
        tokens = self._settings.tokens
        for name in ("Authorization", "Proxy-Authorization") if tokens else ():
            scheme, _, value = headers.get(name, "").strip().partition(" ")
            given = value.strip().encode(errors="replace")
            if scheme.lower() == "basic":
                with contextlib.suppress(ValueError):
                    given = base64.b64decode(given).partition(b":")[2]
            if any(hmac.compare_digest(given, token.encode()) for token in tokens):
                return True
        return False

    def privilege(self, listener: ListenerInfo, target: Target) -> bool:
        """Whether the daemon's credentials may serve this read. Raises if nothing may."""
        if listener.kind == "socket" or target.source is not None:
            return True
        if any(urls.is_under(target.url, prefix) for prefix in self._allow):
            return True
        if self._listed:
            raise Forbidden(f"{target} is not under any --source or --allow prefix, so it is not served over TCP")
        if not (scheme := schemes.of(target.url)).anonymous:
            raise Forbidden(
                f"{target}: any local user can reach TCP, so {scheme.name.upper()} is served there only when listed. "
                f"Start the daemon with --allow {urls.origin_of(target.url)}/, or use the Unix socket."
            )
        return False

    def require_some_of(self, listener: ListenerInfo, folder: Target) -> None:
        """Raises unless something in a bucket or a repository may be read."""
        if not any(f"{prefix}/".startswith(folder.url) for prefix in self._prefixes):
            self.privilege(listener, folder)
