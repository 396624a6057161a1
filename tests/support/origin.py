"""An HTTP origin on raw sockets, because a framework would repair the bad replies that tests need.

    with Origin({"a.bin": b"..."}) as origin:
        shard = origin.add_virtual("big.bin", 6 << 30)      # shard[a:b] is what a read must return
        origin.fault = faults.first(2, faults.cut(7170))
        origin.url("big.bin"), origin.requests, origin.bytes_sent

A fault is a function `(request, reply)` that changes the correct reply or returns another: see `faults`.
With `s3=True` keys are `BUCKET/KEY`, errors are XML and buckets can be listed: see `s3`.
"""

import hashlib
import itertools
import socket
import struct
import threading
from contextlib import suppress
from http.client import responses
from pathlib import Path
from urllib.parse import quote

from tests.support import s3
from tests.support.content import File, Part, Virtual
from tests.support.messages import Reply, Request
from tests.support.ports import bind

_PIECE = 256 * 1024


class Origin:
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
        self.on_connect = None
        """Called with each accepted socket, before TLS. A true result drops the connection."""
        self.requests = []
        self.connections = 0
        self.active = self.most_active = 0
        """Requests being answered: now, and at the peak."""
        self._tags = {}
        self._open = set()
        self._lock = threading.Lock()
        self._accepting = None
        self._socket = bind(0)
        self.port = self._socket.getsockname()[1]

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

    # Its life

    def start(self):
        if self._accepting is None:
            self._stopped = threading.Event()
            self._socket.listen(2048)
            self._accepting = threading.Thread(target=self._accept, args=(self._stopped,), daemon=True)
            self._accepting.start()
        return self

    def stop(self):
        """Drop every connection and refuse new ones. The port stays reserved for `start`."""
        if self._accepting is None:
            return
        self._stopped.set()
        with suppress(OSError):
            socket.create_connection(("127.0.0.1", self.port), 5).close()  # Wakes accept().
        self._accepting.join()
        self._accepting = None
        self._socket.close()
        self._socket = bind(self.port)
        self.drop_connections()

    def drop_connections(self):
        for connection in list(self._open):
            with suppress(OSError):
                socket.socket.shutdown(connection, socket.SHUT_RDWR)

    def close(self):
        self.stop()
        self._socket.close()

    __enter__ = start

    def __exit__(self, *_):
        self.close()

    # Serving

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

    def _accept(self, stopped):
        for number in itertools.count():
            try:
                connection, _ = self._socket.accept()
            except ConnectionError:
                continue
            if stopped.is_set():
                return connection.close()
            self.connections += 1
            self._open.add(connection)
            threading.Thread(target=self._serve, args=(connection, number, stopped), daemon=True).start()

    def _serve(self, connection, number, stopped):
        try:
            connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
            if self.on_connect and self.on_connect(connection):
                return
            if self.tls:
                self._open.discard(connection)
                connection = self.tls.wrap_socket(connection, server_side=True, do_handshake_on_connect=False)
                self._open.add(connection)
                connection.do_handshake()
            with connection.makefile("rb") as lines:
                while (request := _read_request(lines)) and not stopped.is_set():
                    request.connection, request.origin = number, self
                    if not self._answer(connection, request, stopped):
                        break
        except OSError:
            pass
        finally:
            self._open.discard(connection)
            connection.close()

    def _answer(self, connection, request, stopped):
        """Returns whether the connection can take another request."""
        with self._lock:
            self.requests.append(request)
            self.active += 1
            self.most_active = max(self.most_active, self.active)
        try:
            reply = self.reply(request)
            if fault := self.fault:
                reply = fault(request, reply) or reply
            if (delay := self.latency + reply.delay) and stopped.wait(delay):
                return False
            request.status = reply.status
            for piece, counted in _wire(request, reply):
                request.sent += counted
                paced = reply.pace and (counted or reply.pace_head)
                step, pause = reply.pace if paced else (len(piece) or 1, 0)
                for at in range(0, len(piece), step):
                    connection.sendall(piece[at : at + step])
                    if pause and stopped.wait(pause):
                        return False
        finally:
            with self._lock:
                self.active -= 1
        if reply.then == "reset":
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        elif reply.then == "stall":
            while connection.recv(4096):
                pass
        return reply.then == "keep" and request.headers.get("connection", "").lower() != "close"


def _read_request(lines):
    words = lines.readline(1 << 17).decode("latin-1").split()
    if len(words) != 3:
        return None
    headers = {}
    while line := lines.readline(1 << 17).decode("latin-1").strip():
        name, _, value = line.partition(":")
        headers[name.lower()] = value.strip()
    lines.read(int(headers.get("content-length", 0)))
    return Request(words[0], words[1], headers)


def _wire(request, reply):
    """The pieces to send, each with its number of body bytes."""
    if reply.raw is not None:
        yield reply.raw, 0
        return
    size = len(reply.body)
    framing = {"Transfer-Encoding": "chunked"} if reply.chunked else {"Content-Length": size}
    lines = [f"HTTP/1.1 {reply.status} {responses.get(reply.status, 'Odd')}"]
    lines += [f"{name}: {value}" for name, value in (framing | reply.headers).items() if value is not None]
    head = "\r\n".join([*lines, "", ""]).encode("latin-1")
    has_body = request.method != "HEAD"
    end = (size if reply.cut_at is None else min(size, reply.cut_at)) if has_body else 0
    if reply.pace or not end:
        yield head, 0
        head = b""
    step = reply.pace[0] if reply.pace else _PIECE
    for at in range(0, end, step):
        piece = bytes(reply.body[at : min(at + step, end)])
        yield head + (b"%x\r\n%b\r\n" % (len(piece), piece) if reply.chunked else piece), len(piece)
        head = b""
    if reply.chunked and has_body and reply.cut_at is None:
        yield b"0\r\n\r\n", 0
