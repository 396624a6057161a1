"""The ways in which a scenario's origins differ, and the faults that they have."""

import base64
import hashlib
import math
from typing import NamedTuple

from rangefetch.origin.faults import LONG, Fault
from tests.simulation.loop import now
from tests.support import faults


def own_etags(_, reply):
    if reply.headers.get("ETag"):
        reply.headers["ETag"] = reply.headers["ETag"].replace('"', '"mirror-', 1)


def dates_only(_, reply):
    if tag := reply.headers.pop("ETag", None):
        reply.headers["Last-Modified"] = f"Wed, 01 Jan {1000 + int(hashlib.md5(tag.encode()).hexdigest(), 16) % 9000}"


def digests(_, reply):
    if reply.status in (200, 206):
        reply.body = reply.body[:]
        value = base64.b64encode(hashlib.sha256(reply.body).digest()).decode()
        reply.headers["Content-Digest"] = f"sha-256=:{value}:"


DIALECTS = {
    "plain": faults.chain(),
    "dates only": dates_only,
    "no validator": faults.with_headers({"ETag": None}),
    "no ranges": faults.ignore_range(),
    "digests": digests,
    "chunked": faults.change(chunked=True),
    "short ranges": faults.cap_ranges(100_000),
    "416 past the end": faults.refuse_overshoot(),
    "cookie": faults.cookie_gate(),
}


def _failing(*arguments):
    def fault(*_):
        raise Fault(*arguments)

    return fault


def _flipped(then):
    """Only where a digest lets it be noticed."""
    return lambda request, reply: (
        faults.chain(faults.flip(), then)(request, reply) if "Content-Digest" in reply.headers else None
    )


def _relabelled(_, reply):
    for name in {"ETag", "Last-Modified"} & {name for name, value in reply.headers.items() if value}:
        reply.headers[name] = f"other {reply.headers[name]}"


class Kind(NamedTuple):
    fault: object
    dead: bool = False
    """Whether the origin then gives no answer at all about an object."""
    refuses: bool = False
    believed_after: float = math.inf


KINDS = {
    "refused": Kind(_failing("connect", "cannot connect: Connection refused"), dead=True),
    "no such name": Kind(_failing("dns", "cannot look it up in DNS", LONG), dead=True, refuses=True),
    "silent": Kind(faults.stall(), dead=True),
    "silent after the headers": Kind(faults.cut(0, "stall"), dead=True),
    "silent in the body": Kind(faults.cut(7170, "stall")),
    "trickling": Kind(faults.change(pace=(1, 0.5))),
    "slow": Kind(faults.slow(3)),
    "hangs up": Kind(faults.hang_up(), dead=True),
    "not HTTP": Kind(faults.change(raw=b"hello"), dead=True, refuses=True),
    "502": Kind(faults.html_page(502), dead=True),
    "429": Kind(faults.status(429, headers={"Retry-After": 3}), dead=True),
    "redirect loop": Kind(faults.redirect(lambda request: request.target), refuses=True),
    "wrong range": Kind(faults.content_range("bytes {first}-{size}/{size}"), refuses=True),
    "no validator": Kind(faults.with_headers({"ETag": None, "Last-Modified": None}), believed_after=60),
    "400": Kind(faults.status(400), refuses=True),
    "403": Kind(faults.status(403), refuses=True),
    "404": Kind(faults.status(404), refuses=True, believed_after=60),
    "login page": Kind(faults.html_page(), refuses=True),
    "cut": Kind(faults.cut()),
    "cut early": Kind(faults.cut(100)),
    "shifted": Kind(faults.shifted_range(), refuses=True),
    "ignores ranges": Kind(faults.ignore_range(), refuses=True),
    "flipped bit": Kind(_flipped(faults.chain())),
    "flipped bit, cut": Kind(_flipped(faults.cut(40_000))),
    "another ETag": Kind(_relabelled, believed_after=2.5),
}


def for_a_while(seconds, fault):
    until = now() + seconds
    return faults.when(lambda _: now() < until, fault)
