"""The headers that rangefetch adds to plain HTTP."""

from collections.abc import Iterable

import xxhash

ERROR = "Rangefetch-Error"
"""Error reply: the error's code. See `codes`."""
REASON = "Rangefetch-Reason"
"""Error reply: the code of the origin's fault behind the error, if there was one."""
MESSAGE = "Rangefetch-Message"
"""Error reply: the text, percent-encoded. It is a header because some error replies must have no body."""
BLAME = "Rangefetch-Blame"
"""Error reply: `wait` if the origin is still being tried, `loop` if the request came back to a daemon."""
LAST_REPLY = "Rangefetch-Last-Reply"
"""Error reply, with `wait`: what the origin last answered, percent-encoded."""
FRESH = "Rangefetch-Fresh"
"""Reply: the seconds for which this version may be used without asking again."""
UNVERIFIED = "Rangefetch-Unverified"
"""Reply: 1 if a read of the whole object must pass through the daemon, which has a digest to compare."""
COMPARES = "Rangefetch-Compares"
"""Request: the reader compares the object's digests itself."""
WANTED, AHEAD = "Rangefetch-Wanted", "Rangefetch-Ahead"
"""HEAD request: fetch this range first, for a reader that waits or ahead of one. In the reply: 1 if it is cached."""
DEADLINE = "Rangefetch-Deadline"
"""Request: give up after this many seconds without progress, if that is sooner than `--deadline`."""
PROTOCOL = "Rangefetch-Protocol"
"""A client's greeting, a child's request and its parent's reply: `protocol.NUMBER`."""
VIA = "Rangefetch-Via"
"""Request: the daemons that are waiting for this read."""
CHILD = "Rangefetch-Child"
"""Request: a daemon asks its parent, and wants VERSION and CHECKSUM in the reply. JSON."""
SHARD = "Rangefetch-Shard"
"""Request to a parent: what a router in front of several parents hashes on."""
VERSION = "Rangefetch-Version"
"""Reply to a child: the origin's own size and validators. JSON."""
CHECKSUM = "Rangefetch-Checksum"
"""Reply to a child: see `checksum`."""
REQUEST_PAYER = "x-amz-request-payer"
"""Request: S3's own header, by which a reader agrees that the daemon's account pays."""
ENCRYPTION_KEYS = ("x-amz-server-side-encryption-customer-key", "x-goog-encryption-key", "x-ms-encryption-key")
"""With these a reader gives a store the key to an object."""


def checksum(version: str, start: int, body: Iterable[bytes | memoryview]) -> str:
    """What a parent vouches for: these bytes, at this offset, of the version in its header."""
    digest = xxhash.xxh3_64(f"{version} {start} ".encode())
    for piece in body:
        digest.update(piece)
    return digest.hexdigest()
