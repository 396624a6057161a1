"""An origin that serves one token shard and gets a share of its replies wrong, as a busy CDN does.

    python examples/flaky_origin.py --listen 127.0.0.1:8000
    curl -r 0-16383 http://127.0.0.1:8000/tokens.npy

The shard is 8 MiB of raw little-endian uint16 tokens, and is the same on every run.
"""

import argparse
import contextlib
import random
import re
import signal
import sys
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

PATH = "/tokens.npy"
SHARD = random.Random(0).randbytes(8 * 2**20)
CUT = 7170
ERROR_PAGE = b"<html><body><h1>502 Bad Gateway</h1></body></html>".ljust(CUT)
FAULTS = ("error page", "cut body", "hang-up")


class FlakyOrigin(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, address, share=0.2, seed=0):
        super().__init__(address, Handler)
        self.share = share
        self.chance = random.Random(seed)
        self.replies = []
        """The fault of each reply so far; None for a good one."""

    @property
    def url(self):
        host, port = self.server_address
        return f"http://{host}:{port}{PATH}"

    def next_fault(self):
        fault = self.chance.choice(FAULTS) if self.chance.random() < self.share else None
        self.replies.append(fault)
        return fault


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def do_GET(self):
        if self.path.partition("?")[0] != PATH:
            return self.reply(404, {}, f"The only object here is {PATH}\n".encode())
        status, headers, body = select(self.headers.get("Range", ""))
        fault = self.server.next_fault()
        if fault == "error page":
            self.reply(502, {"Content-Type": "text/html"}, ERROR_PAGE)
        elif fault == "cut body":
            self.reply(status, headers, body, cut=min(CUT, len(body) // 2))
            self.close_connection = True
        elif fault == "hang-up":
            self.close_connection = True
        else:
            self.reply(status, headers, body)

    do_HEAD = do_GET

    def reply(self, status, headers, body, cut=None):
        self.send_response(status)
        for name, value in (headers | {"Content-Length": len(body)}).items():
            self.send_header(name, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body[:cut])

    def log_message(self, *_):
        pass


def select(byte_range):
    """The status, headers and body of a correct reply."""
    size = len(SHARD)
    headers = {"Content-Type": "application/octet-stream", "ETag": '"tokens-1"', "Accept-Ranges": "bytes"}
    match = re.fullmatch(r"bytes=([0-9]{0,19})-([0-9]{0,19})", byte_range)
    if match is None or not any(match.groups()):
        return 200, headers, SHARD
    first, last = match.groups()
    start = int(first) if first else max(size - int(last), 0)
    end = min(int(last) + 1, size) if first and last else size
    if start >= end:
        return 416, {"Content-Range": f"bytes */{size}"}, b""
    return 206, headers | {"Content-Range": f"bytes {start}-{end - 1}/{size}"}, SHARD[start:end]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--listen", default="127.0.0.1:8000", metavar="HOST:PORT", help="default: %(default)s")
    parser.add_argument("--share", type=float, default=0.2, help="of replies that are faulty; default: 0.2")
    options = parser.parse_args()
    host, _, port = options.listen.rpartition(":")
    if not (host and port.isdecimal() and int(port) < 65536):
        parser.error(f"--listen takes HOST:PORT, not {options.listen!r}")
    if not 0 <= options.share <= 1:
        parser.error(f"--share takes a number from 0 to 1, not {options.share}")
    try:
        origin = FlakyOrigin((host, int(port)), options.share)
    except OSError as error:
        sys.exit(f"cannot listen on {options.listen}: {error.strerror}")
    signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # A container's first process has no default handler.
    print(f"Serving {origin.url} with {origin.share:.0%} of replies faulty", flush=True)
    with origin, contextlib.suppress(KeyboardInterrupt):
        origin.serve_forever()


if __name__ == "__main__":
    main()
