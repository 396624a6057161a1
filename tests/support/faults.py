"""Faults for the test origin. Each function here returns one, to be assigned to `origin.fault`.

A fault is called with the request and the correct reply. It changes that reply, or returns another.
"""

import itertools
import random
import threading
from collections import Counter
from fnmatch import fnmatchcase

from tests.support import s3
from tests.support.content import Part
from tests.support.messages import Reply

# Choosing when


def when(applies, fault):
    return lambda request, reply: fault(request, reply) if applies(request) else None


def first(count, fault):
    """Only for the next `count` requests."""
    numbers = itertools.count()
    return when(lambda _: next(numbers) < count, fault)


def after(count, fault):
    """For all but the next `count` requests."""
    numbers = itertools.count()
    return when(lambda _: next(numbers) >= count, fault)


def on_path(pattern, fault):
    """Only for keys that match a shell pattern."""
    return when(lambda request: fnmatchcase(request.key, pattern), fault)


def chain(*faults):
    def fault(request, reply):
        for step in faults:
            reply = step(request, reply) or reply
        return reply

    return fault


def in_turn(*faults):
    turns = itertools.cycle(faults)
    return lambda request, reply: next(turns)(request, reply)


def change(**fields):
    """Set fields of the reply."""
    return lambda _, reply: vars(reply).update(fields)


def with_headers(headers):
    """Set headers of the reply; None removes one."""
    return lambda _, reply: reply.headers.update(headers)


# Broken bodies. They spare a body that is no longer than the cut.


def _past(count, fault):
    def past(request, reply):
        if reply.status in (200, 206) and request.method == "GET" and len(reply.body) > count:
            return fault(request, reply)

    return past


def cut(count=7170, then="close"):
    """Good headers, but the connection ends (close, reset) or goes silent (stall) after `count` bytes."""
    return _past(count, change(cut_at=count, then=then))


def short_body(count=7170):
    """A short body with a Content-Length to match."""
    return _past(count, lambda _, reply: setattr(reply, "body", Part(reply.body, 0, count)))


def cut_without_length(count=7170):
    return _past(count, chain(cut(count), with_headers({"Content-Length": None})))


def cut_chunked(count=7170):
    return _past(count, change(chunked=True, cut_at=count, then="close"))


# Wrong replies


def html(size=7170):
    return b"<!DOCTYPE html>\n<html><head><title>Sign in</title></head><body>".ljust(size)[:size]


def html_page(status=200, size=7170):
    return lambda *_: Reply(status, {"Content-Type": "text/html; charset=utf-8"}, html(size))


def ignore_range():
    def fault(request, reply):
        if reply.status == 206:
            return Reply(200, reply.headers | {"Content-Range": None}, reply.body.whole)

    return fault


def shifted_range(by=4):
    """Another span of the same length, truthfully labelled."""

    def fault(request, reply):
        if reply.status == 206:
            part, size = reply.body, len(reply.body.whole)
            step = by if part.end + by <= size else -min(by, part.start)
            reply.body = Part(part.whole, part.start + step, part.end + step)
            reply.headers["Content-Range"] = f"bytes {part.start + step}-{part.end + step - 1}/{size}"

    return fault


def content_range(template):
    """Write Content-Range from `{first}`, `{last}`, `{end}`, `{length}` and `{size}`."""

    def fault(request, reply):
        if reply.status == 206:
            part = reply.body
            reply.headers["Content-Range"] = template.format(
                first=part.start, last=part.end - 1, end=part.end, length=len(part), size=len(part.whole)
            )

    return fault


def flip(at=5):
    """One wrong bit."""

    def fault(_, reply):
        reply.body = bytearray(reply.body[:])
        reply.body[at] ^= 1

    return _past(at, fault)


# Servers that bend HTTP


def cap_ranges(most):
    """No more than this many bytes of any range."""

    def fault(_, reply):
        if reply.status == 206 and len(part := reply.body) > most:
            reply.body = Part(part.whole, part.start, part.start + most)
            reply.headers["Content-Range"] = f"bytes {part.start}-{part.start + most - 1}/{len(part.whole)}"

    return fault


def refuse_overshoot(says_size=True):
    """416 for a range that only ends past the object."""

    def fault(request, reply):
        if reply.status == 206 and request.span(1 << 62)[1] in range((size := len(reply.body.whole)) + 1, 1 << 62):
            return Reply(416, {"Content-Range": f"bytes */{size}" if says_size else None})

    return fault


def cookie_gate():
    """A redirect to the same URL, until the request has the cookie that this sets."""

    def fault(request, _):
        if "pass=1" not in request.headers.get("cookie", ""):
            return Reply(302, {"Location": request.target, "Set-Cookie": "pass=1; Path=/"})

    return fault


# Errors and silence


def status(code, body=b"", headers=None):
    return lambda *_: Reply(code, dict(headers or {}), body)


def s3_error(status, code, message=None, headers=None, **details):
    return lambda *_: s3.error(status, code, message, headers, **details)


def redirect(location, code=302):
    """`location` is a string, or a function of the request."""
    return lambda request, _: Reply(code, {"Location": location(request) if callable(location) else location})


def hang_up(then="close"):
    """No reply at all."""
    return change(raw=b"", then=then)


def stall():
    return hang_up("stall")


def slow(seconds):
    return change(delay=seconds)


def hold(event):
    """Answer once the event is set."""

    def fault(*_):
        event.wait(120)

    return fault


SLOW_DOWN = s3_error(503, "SlowDown", "Please reduce your request rate.")
STALLS = {
    "silent": stall(),
    "silent after the headers": cut(0, "stall"),
    "silent inside the body": cut(7170, "stall"),
    "silent before the last byte": cut(16383, "stall"),
    "silent inside an error's body": chain(html_page(502), change(cut_at=9, then="stall")),
    "trickling headers": change(pace=(1, 0.5), pace_head=True),
    "trickling body": change(pace=(1, 0.5)),
}


# A mix

KINDS = {
    "cut": (cut(), cut(then="reset"), short_body(), cut_without_length(), cut_chunked()),
    "wrong": (html_page(), shifted_range(), content_range("bytes {first}-{size}/{size}")),
    "errors": (html_page(502), status(500), s3_error(503, "SlowDown"), hang_up(), hang_up("reset")),
    "stalls": (stall(), cut(then="stall")),
}


class Mix:
    """A seeded share of replies is faulty. `injected` counts them by kind.

    `kinds` holds names from KINDS, or faults. `paths` is a shell pattern for the keys to hit.
    """

    def __init__(self, share, seed=0, kinds=("cut", "wrong", "errors"), paths="*"):
        self.share, self.kinds, self.paths = share, tuple(kinds), paths
        self.injected = Counter()
        self._random = random.Random(seed)
        self._lock = threading.Lock()

    def __call__(self, request, reply):
        with self._lock:
            if not fnmatchcase(request.key, self.paths) or self._random.random() >= self.share:
                return None
            kind = self._random.choice(self.kinds)
            fault = kind if callable(kind) else self._random.choice(KINDS[kind])
            self.injected[kind] += 1
        return fault(request, reply)
