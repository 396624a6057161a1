"""Who may read what, and with whose credentials. No I/O."""

import base64
import contextlib
import hmac
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

from rangefetch import urls
from rangefetch.config import Address, Settings
from rangefetch.errors import Denied
from rangefetch.origin.targets import Target, Targets

Kind = Literal["socket", "tcp", "metrics"]

_HOST = re.compile(r"(?:\[([^\]]*)\]|([^:]*))(?::[0-9]*)?")


class NeedsToken(Denied):
    """401 rather than 403."""


@dataclass(frozen=True)
class Door:
    """The listener that a request came in by."""

    kind: Kind
    loopback: bool = True


def is_local_name(host: str) -> bool:
    match = _HOST.fullmatch(host.strip().lower())
    if match is None:
        return False
    name = (match[1] or match[2] or "").rstrip(".")
    return name.endswith(".localhost") or name == "0.0.0.0" or Address(name, 0).is_loopback


class Access:
    def __init__(self, settings: Settings, targets: Targets) -> None:
        self._settings = settings
        self._allow = tuple(targets.expand(prefix) for prefix in settings.allow)
        self._listed = bool(settings.allow or settings.sources)

    def screen(self, door: Door, headers: Mapping[str, str], proxied: bool) -> None:
        """Keep web pages out: a browser will send their requests to loopback, or rebind a name to it."""
        if door.kind == "socket":
            return
        if "Origin" in headers or headers.get("Sec-Fetch-Site", "none").lower() not in (
            "none",
            "same-origin",
        ):
            raise Denied("requests from web pages are refused")
        foreign = door.loopback and not proxied and not is_local_name(headers.get("Host", "localhost"))
        if foreign and not self._has_token(headers):
            raise Denied("the Host header must be localhost or a loopback address")

    def may_read(self, door: Door, headers: Mapping[str, str], *, child: bool = False) -> None:
        guarded = not door.loopback or (child and self._settings.token is not None)
        if door.kind == "tcp" and guarded and not self._settings.open_reads and not self._has_token(headers):
            raise NeedsToken("this daemon needs its token, as a bearer or as the password in the URL")

    def may_control(self, door: Door, headers: Mapping[str, str]) -> None:
        if door.kind != "socket" and not self._has_token(headers):
            raise Denied("this call needs the daemon's Unix socket, or its token")

    def _has_token(self, headers: Mapping[str, str]) -> bool:
        token = self._settings.token
        for name in ("Authorization", "Proxy-Authorization") if token else ():
            scheme, _, value = headers.get(name, "").strip().partition(" ")
            given = value.strip().encode(errors="replace")
            if scheme.lower() == "basic":
                with contextlib.suppress(ValueError):
                    given = base64.b64decode(given).partition(b":")[2]
            if token and hmac.compare_digest(given, token.encode()):
                return True
        return False

    def privilege(self, door: Door, target: Target) -> bool:
        """Whether the daemon's credentials may serve this read. Raises if nothing may."""
        if door.kind == "socket" or target.source is not None:
            return True
        if any(urls.is_under(target.url, prefix) for prefix in self._allow):
            return True
        if self._listed:
            raise Denied(f"{target} is not under any --source or --allow prefix, so it is not served over TCP")
        if target.url.startswith("s3://"):
            bucket = urls.split(target.url)[1]
            raise Denied(
                f"{target}: any local user can reach TCP, so S3 is served there only when listed. Start the daemon "
                f"with --allow s3://{bucket}/, or use the Unix socket."
            )
        return False

    def sees_bucket(self, door: Door, bucket: str) -> bool:
        """Whether anything in a bucket may be read."""
        root = f"s3://{bucket}/"
        prefixes = (*self._allow, *(source.sites[0].prefix for source in self._settings.sources))
        return door.kind == "socket" or any(prefix == "s3://" or f"{prefix}/".startswith(root) for prefix in prefixes)
