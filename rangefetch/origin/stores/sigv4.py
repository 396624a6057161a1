"""Signature Version 4 for S3. botocore's own signing costs several times the rest of a request. No I/O."""

import hashlib
import hmac
from collections.abc import Container, Mapping
from datetime import UTC, datetime
from functools import lru_cache
from typing import NamedTuple, Protocol


class Keys(Protocol):
    access_key: str
    secret_key: str
    token: str | None


class Scope(NamedTuple):
    region: str
    service: str
    payload: str
    """The body's hash, or a word such as UNSIGNED-PAYLOAD."""


def sign(
    method: str, url: str, headers: Mapping[str, str], keys: Keys, scope: Scope, now: float, also: Container[str] = ()
) -> dict[str, str]:
    """The headers to add. The x-amz headers are signed, and `also` these. The URL's path and query are canonical."""
    stamp = stamp_of(int(now))
    added = {"X-Amz-Date": stamp, "X-Amz-Content-SHA256": scope.payload}
    if keys.token:
        added["X-Amz-Security-Token"] = keys.token
    authority, _, target = url.partition("://")[2].partition("/")
    path, _, query = target.partition("?")
    if query:
        pairs = sorted(pair.partition("=")[::2] for pair in query.split("&"))
        query = "&".join(map("=".join, pairs))
    signed = {"host": authority.rpartition("@")[2]}
    for name, value in (*headers.items(), *added.items()):
        if (name := name.lower()).startswith("x-amz-") or name in also:
            signed[name] = " ".join(value.split())
    names = sorted(signed)
    listed, lines = ";".join(names), "".join([f"{name}:{signed[name]}\n" for name in names])
    canonical = f"{method}\n/{path}\n{query}\n{lines}\n{listed}\n{scope.payload}"
    credential = _credential(stamp, scope)
    digest = hashlib.sha256(canonical.encode(errors="surrogateescape")).hexdigest()
    signer = _signer(keys.secret_key, credential).copy()
    signer.update(f"AWS4-HMAC-SHA256\n{stamp}\n{credential}\n{digest}".encode())
    added["Authorization"] = (
        f"AWS4-HMAC-SHA256 Credential={keys.access_key}/{credential}, SignedHeaders={listed}, "
        f"Signature={signer.hexdigest()}"
    )
    return added


class Chain:
    """The signatures of a body's chunks. Each covers the one before, and the first covers the request's."""

    def __init__(self, keys: Keys, scope: Scope, stamp: str, signature: str) -> None:
        credential = _credential(stamp, scope)
        self._signer, self._context = _signer(keys.secret_key, credential), f"{stamp}\n{credential}"
        self._previous = signature

    def sign(self, kind: str, digests: str) -> bytes:
        signer = self._signer.copy()
        signer.update(f"AWS4-HMAC-SHA256-{kind}\n{self._context}\n{self._previous}\n{digests}".encode())
        self._previous = signer.hexdigest()
        return self._previous.encode()


def _credential(stamp: str, scope: Scope) -> str:
    return f"{stamp[:8]}/{scope.region}/{scope.service}/aws4_request"


@lru_cache(maxsize=16)
def stamp_of(second: int) -> str:
    return f"{datetime.fromtimestamp(second, UTC):%Y%m%dT%H%M%SZ}"


@lru_cache(maxsize=64)
def _signer(secret: str, credential: str) -> hmac.HMAC:
    """With the key of one day, region and service."""
    key = f"AWS4{secret}".encode()
    for step in credential.split("/"):
        key = hmac.digest(key, step.encode(), "sha256")
    return hmac.new(key, digestmod="sha256")
