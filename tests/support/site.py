"""What a test origin holds, how it answers and what it has seen. A subclass gives it a `port` and a transport."""

import hashlib
from contextlib import suppress
from http.client import responses
from pathlib import Path
from urllib.parse import quote

from tests.support import s3
from tests.support.content import File, Part, Virtual
from tests.support.messages import Reply


class Site:
    def __init__(self, objects=None, *, folder=None, latency=0.0, tls=None, s3=False, fault=None):
        """`tls` is a server's SSLContext. `latency` is the seconds before each reply."""
        self.objects = dict(objects or {})
        self.folder = folder and Path(folder)
        self.latency = latency
        self.tls = tls
        self.s3 = s3
        self.fault = fault
        self.page_size = 1000
        """The most keys in one page of a listing."""
        self.requests = []
        self.connections = 0
        self.active = self.most_active = 0
        """Requests being answered: now, and at the peak."""
        self._tags = {}

    # What it serves

    def add(self, key, content):
        """Add or replace an object, and return its URL."""
        self.objects[key] = content
        return self.url(key)

    def add_virtual(self, key, size, version=0):
        self.objects[key] = content = Virtual(key, size, version)
        return content

    def find(self, key):
        content = self.objects.get(key)
        if content is None and self.folder and ".." not in key.split("/"):
            path = self.folder / key.lstrip("/")
            with suppress(OSError, ValueError):
                return File(path) if path.is_file() else None
        return content

    def keys(self):
        files = self.folder.rglob("*") if self.folder else ()
        names = {path.relative_to(self.folder).as_posix() for path in files if path.is_file()}
        return sorted(names | set(self.objects))

    def etag(self, key, content):
        if hasattr(content, "tag"):
            return f'"{content.tag}"'
        known = self._tags.get(key)
        if known is None or known[0] is not content:
            known = self._tags[key] = content, f'"{hashlib.md5(content).hexdigest()}"'
        return known[1]

    @property
    def base(self):
        return f"{'https' if self.tls else 'http'}://127.0.0.1:{self.port}"

    def url(self, key):
        return f"{self.base}/{quote(key)}"

    @property
    def aws_environment(self):
        """The variables that point a daemon or an AWS client at this origin."""
        return s3.environment(self.base)

    # What it saw

    @property
    def bytes_sent(self):
        return sum(request.sent for request in list(self.requests))

    @property
    def unhedged(self):
        """The requests, less the daemon's hedges, of which a busy machine causes a few. Only they close at once."""
        return [request for request in list(self.requests) if request.headers.get("connection") != "close"]

    def clear_log(self):
        self.requests, self.connections, self.most_active = [], 0, 0

    # Answering

    def faulty_reply(self, request):
        reply, fault = self.reply(request), self.fault
        return (fault and fault(request, reply)) or reply

    def reply(self, request, key=None):
        """The correct reply to a request, or to the same request for another key."""
        key = request.key if key is None else key
        if request.method not in ("GET", "HEAD"):
            return self._error(405, "MethodNotAllowed")
        if self.s3 and not key.partition("/")[2]:
            return s3.bucket_reply(self, request)
        content = self.find(key)
        if content is None:
            return self._error(404, "NoSuchKey")
        size, etag = len(content), self.etag(key, content)
        if request.headers.get("if-match", etag) not in (etag, "*"):
            return self._error(412, "PreconditionFailed")
        headers = {
            "Content-Type": "application/octet-stream",
            "Accept-Ranges": "bytes",
            "ETag": etag,
            "Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT" if self.s3 else None,
        }
        span = request.span(size)
        if span is None:
            return Reply(200, headers, Part(content, 0, size))
        start, end = span
        if start >= end:
            refusal = self._error(416, "InvalidRange")
            refusal.headers["Content-Range"] = f"bytes */{size}"
            return refusal
        return Reply(206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{size}"}, Part(content, *span))

    def _error(self, status, code):
        if self.s3:
            return s3.error(status, code)
        return Reply(status, {"Content-Type": "text/plain"}, responses[status].encode())
