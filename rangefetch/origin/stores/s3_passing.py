"""Signing a client's S3 request again, as the client itself would have for the store's address. No I/O.

Only the head is signed, over the client's own hash of the body, so the store still compares the two. Where the client
has signed each chunk, those signatures are chained to its own, and so each is compared here and made again.
"""

import hashlib
import re
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from rangefetch.errors import Denied
from rangefetch.origin.faults import AT_ONCE, Fault
from rangefetch.origin.http.network import Passed
from rangefetch.origin.stores import sigv4

_SIGNED_CHUNKS = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"
_CHUNK_HEAD = re.compile(rb"([0-9A-Fa-f]{1,8});chunk-signature=([0-9a-f]{64})\r\n")
_TRAILER_SIGNATURE = re.compile(rb"x-amz-trailer-signature:([0-9a-f]{64})")
_LARGEST_CHUNK = 16 * 1024 * 1024
_LONGEST_HEAD, _LONGEST_TRAILER = 128, 4096
_OF_NOTHING = hashlib.sha256().hexdigest()


class Claim(NamedTuple):
    """What a client's signature says."""

    access_key: str
    temporary: bool
    region: str
    signed_headers: frozenset[str]
    stamp: str
    signature: str


def refusal(why: str) -> Fault:
    return Fault("denied", f"rangefetch did not send it, because {why}", AT_ONCE, Denied)


def signed(request: Passed, claim: Claim, keys: sigv4.Keys, scope: sigv4.Scope, now: float) -> Passed:
    headers = dict(request.headers)
    payload = headers.pop("x-amz-content-sha256", "UNSIGNED-PAYLOAD")
    if "ECDSA" in payload:
        raise refusal("its chunks are signed with SigV4a")
    scope = scope._replace(payload=payload)
    headers |= sigv4.sign(request.method, request.url, headers, keys, scope, now, claim.signed_headers)
    body = request.body
    if body is not None and payload.startswith(_SIGNED_CHUNKS):
        ours = sigv4.Chain(keys, scope, headers["X-Amz-Date"], headers["Authorization"][-64:])
        theirs = sigv4.Chain(keys, scope._replace(region=claim.region), claim.stamp, claim.signature)

        def sign_again(kind: str, digests: str, signature: bytes) -> bytes:
            # The secret of a process's own temporary keys is not known here.
            if claim.access_key == keys.access_key and theirs.sign(kind, digests) != signature:
                raise refusal("a chunk of its body does not match its signature")
            return ours.sign(kind, digests)

        body = _chunks_signed_again(body, sign_again)
    return request._replace(headers=headers, body=body)


async def _chunks_signed_again(
    body: AsyncIterator[bytes], sign: Callable[[str, str, bytes], bytes]
) -> AsyncIterator[bytes]:
    """The length stays the same. The last frame is held back until the client's body has ended in order."""
    waiting, ended = bytearray(), 0
    async for data in body:
        waiting += data
        at = 0
        while not ended and (head := _CHUNK_HEAD.match(waiting, at)):
            if (size := int(head[1], 16)) > _LARGEST_CHUNK:
                raise refusal(f"a signed chunk has {size} bytes, over the limit of {_LARGEST_CHUNK}")
            if len(waiting) < (end := head.end() + size + (2 if size else 0)):
                break
            digest = hashlib.sha256(waiting[head.end() : head.end() + size]).hexdigest()
            waiting[slice(*head.span(2))] = sign("PAYLOAD", f"{_OF_NOTHING}\n{digest}", head[2])
            at, ended = (end, 0) if size else (at, end - at)
        else:
            if len(waiting) - at > (ended + _LONGEST_TRAILER if ended else _LONGEST_HEAD):
                raise refusal("its signed chunks are malformed")
        if at:
            yield bytes(waiting[:at])
            del waiting[:at]
    if not ended:
        raise refusal("its signed chunks have no end")
    if trailer := _TRAILER_SIGNATURE.search(waiting, ended):
        fields = b"".join(line + b"\n" for line in waiting[ended : trailer.start()].splitlines() if line)
        waiting[slice(*trailer.span(1))] = sign("TRAILER", hashlib.sha256(fields).hexdigest(), trailer[1])
    yield bytes(waiting)
