"""An HTTP origin on raw sockets, because a framework would repair the bad replies that tests need.

    with Origin({"a.bin": b"..."}) as origin:
        shard = origin.add_virtual("big.bin", 6 << 30)      # shard[a:b] is what a read must return
        origin.fault = faults.first(2, faults.cut(7170))
        origin.url("big.bin"), origin.requests, origin.bytes_sent

A fault is a function `(request, reply)` that changes the correct reply or returns another: see `faults`.
With `s3=True` keys are `BUCKET/KEY`, errors are XML and buckets can be listed: see `s3`.
"""

import itertools
import socket
import struct
import threading
from contextlib import suppress
from http.client import responses

from tests.support.messages import Request
from tests.support.ports import bind
from tests.support.site import Site

_PIECE = 256 * 1024


class Origin(Site):
    def __init__(self, objects=None, **options):
        super().__init__(objects, **options)
        self.on_connect = None
        """Called with each accepted socket, before TLS. A true result drops the connection."""
        self._open = set()
        self._lock = threading.Lock()
        self._accepting = None
        self._socket = bind(0)
        self.port = self._socket.getsockname()[1]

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
            reply = self.faulty_reply(request)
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
    return Request(words[0], words[1], headers, body=lines.read(int(headers.get("content-length", 0))))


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
