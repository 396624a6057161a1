"""Carrying out a `Passage`. If either side breaks off, so does the other."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable
from urllib.parse import urlsplit

from aiohttp import web
from multidict import CIMultiDict

from rangefetch.origin.backend import receive_all
from rangefetch.origin.faults import Fault
from rangefetch.origin.http.network import Network
from rangefetch.server.passing.passage import MOST_KEPT, Passage, of_the_message

_PIECE = 1024 * 1024


async def relay(
    network: Network, request: web.BaseRequest, passage: Passage, release: Callable[[Iterable[str]], Awaitable[None]]
) -> web.StreamResponse:
    """`release` is told what has been written, before the client can know. Raises a Fault until the reply begins."""
    sent, kept = passage.request, bytearray()
    if passage.keeps_request and sent.body is not None:
        sent = sent._replace(body=_keeping(sent.body, kept))
    if passage.keeps_reply:
        sent = sent._replace(headers=sent.headers | {"accept-encoding": "identity"})

    def go_on() -> None:
        if request.transport is not None and "expect" in sent.headers:
            request.transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    with contextlib.closing(await network.pass_on(sent, go_on)) as response:
        headers, early = CIMultiDict(of_the_message(response.headers.items())), b""
        learns = passage.learn is not None and response.status in (301, 307, 400, 403)
        if passage.keeps_reply or learns:
            early = await receive_all(response, MOST_KEPT)
        if passage.learn is not None and learns:
            await passage.learn(response, early)
        if passage.addresses is not None:
            _readdress(headers, *passage.addresses)
            if passage.edits_reply and early and len(early) <= MOST_KEPT:
                early = early.replace(passage.addresses[0].encode(), passage.addresses[1].encode())
                headers["Content-Length"] = str(len(early))
        written = list(passage.written(bytes(kept), early)) if passage.written and response.status < 300 else []
        reply = web.StreamResponse(status=response.status, headers=headers)
        if not request.content.at_eof():  # The store has answered without the body, which must not pass for a request.
            reply.force_close()
        try:
            # A copy or a completion takes effect during its reply, so each piece may be the one that tells of it.
            await release(written)
            await reply.prepare(request)
            while data := early or await response.receive(_PIECE):
                await release(written)
                await reply.write(data)
                early = b""
            await release(written)
        except Fault:
            raise ConnectionAbortedError from None
    return reply


async def _keeping(body: AsyncIterator[bytes], kept: bytearray) -> AsyncIterator[bytes]:
    async for data in body:
        kept += data[: MOST_KEPT - len(kept)]
        yield data


def _readdress(headers: CIMultiDict[str], store: str, run: str) -> None:
    location = headers.get("Location", "")
    for theirs, ours in ((store, run), (urlsplit(store).path, urlsplit(run).path)):
        if location.startswith(f"{theirs}/") and not location.startswith("//"):
            headers["Location"] = ours + location.removeprefix(theirs)
