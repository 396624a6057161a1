"""The framing of replies, fed to a connection in pieces of any size."""

import asyncio
from unittest.mock import Mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangefetch.origin.faults import Fault
from rangefetch.origin.http.connection import SCRATCH, Connection, HttpResponse
from tests.faults.shards import each

OK = b"HTTP/1.1 200 OK\r\n"
CHUNKED = OK + b"Transfer-Encoding: chunked\r\n\r\n"


def receive(wire, step, into=None):
    """The body, and whether the connection was kept for another request."""

    async def feed(connection):
        rest = wire
        while rest:
            buffer = connection.get_buffer(-1)
            count = min(step, len(rest), len(buffer))
            buffer[:count], rest = rest[:count], rest[count:]
            connection.buffer_updated(count)
            await asyncio.sleep(0)
        connection.eof_received()

    async def run():
        connection, kept, body = Connection(memoryview(bytearray(SCRATCH))), [], b""
        connection.connection_made(Mock())
        feeding = asyncio.create_task(feed(connection))
        response = HttpResponse(connection, await connection.read_head(), into, kept.append)
        while data := await response.receive():
            body += data
        await feeding
        return body, bool(kept)

    return asyncio.run(run())


@pytest.mark.parametrize("step", [1, 7, 1000])
@each(
    ("wire", "reusable"),
    {
        "a length": (OK + b"Content-Length: 5\r\n\r\nhello", True),
        "the same length twice": (OK + b"Content-Length: 5\r\ncontent-length: 5\r\n\r\nhello", True),
        "bare line feeds and no reason": (b"HTTP/1.1 200\nContent-Length:5\n\nhello", True),
        "a folded header": (OK + b"A: b\r\n c\r\nContent-Length: 5\r\n\r\nhello", True),
        "an interim reply": (b"HTTP/1.1 103 Hints\r\n\r\n" + OK + b"Content-Length: 5\r\n\r\nhello", True),
        "chunks and a trailer": (CHUNKED + b"2;x=y\r\nhe\r\n3\r\nllo\r\n0\r\nA: b\r\n\r\n", True),
        "chunks, and a length that does not count": (
            OK + b"Content-Length: 2\r\nTransfer-Encoding: chunked\r\n\r\n5\r\nhello\r\n0\r\n\r\n",
            False,
        ),
        "a close": (OK + b"Connection: close\r\nContent-Length: 5\r\n\r\nhello", False),
        "HTTP/1.0": (b"HTTP/1.0 200 OK\r\nContent-Length: 5\r\n\r\nhello", False),
        "no length": (OK + b"\r\nhello", False),
    },
)
def test_sound_replies(wire, reusable, step):
    assert receive(wire, step) == receive(wire, step, memoryview(bytearray(8))) == (b"hello", reusable)


@each(
    ("wire", "reason"),
    {
        "not HTTP": (b"SSH-2.0-OpenSSH\r\n", "malformed"),
        "two lengths": (OK + b"Content-Length: 5\r\nContent-Length: 4\r\n\r\nhello", "malformed"),
        "a negative length": (OK + b"Content-Length: -5\r\n\r\nhello", "malformed"),
        "a line that is no header": (OK + b"hello\r\n\r\n", "malformed"),
        "endless headers": (OK + b"A: b\r\n" * 50_000, "malformed"),
        "blanks before a NUL": (OK + b"A:" + b" " * 200_000 + b"\0\r\n\r\n", "malformed"),
        "half a head": (OK + b"Content-Le", "disconnected"),
        "half a body": (OK + b"Content-Length: 5\r\n\r\nhel", "truncated"),
        "no last chunk": (CHUNKED + b"5\r\nhello\r\n", "truncated"),
        "a chunk longer than it says": (CHUNKED + b"3\r\nhello\r\n0\r\n\r\n", "truncated"),
    },
)
def test_broken_replies(wire, reason):
    for into in None, memoryview(bytearray(8)):
        with pytest.raises(Fault) as caught:
            receive(wire, 4096, into)
        assert caught.value.reason == reason


@given(st.lists(st.binary(min_size=1, max_size=20), max_size=5), st.integers(1, 30))
def test_any_chunks_give_their_bytes(chunks, step):
    wire = CHUNKED + b"".join(b"%x\r\n%b\r\n" % (len(chunk), chunk) for chunk in [*chunks, b""])
    assert receive(wire, step) == (b"".join(chunks), True)
