"""Replies that carry a digest of a whole object, from an origin that ignores Range.

No byte of such a reply is trusted before its end, and it may be too large to hold. So the first is read to its end,
for the sums of its blocks. Later replies with that digest are then trusted block by block.
"""

from array import array

import xxhash

from rangefetch.origin.backend import Body
from rangefetch.origin.faults import Fault

_BLOCK = 256 * 1024


class BlockSums:
    def __init__(self) -> None:
        self.sums = array("Q")
        self.size = 0
        self._block = xxhash.xxh3_64()

    def update(self, data: bytes | memoryview) -> None:
        view = memoryview(data)
        while view:
            part = view[: _BLOCK - self.size % _BLOCK]
            if not self.size % _BLOCK:
                self._block.reset()
                self.sums.append(0)
            self._block.update(part)
            self.sums[-1] = self._block.intdigest()
            self.size += len(part)
            view = view[len(part) :]


class CheckedBody:
    """A body of which only whole blocks that match their sums are passed on."""

    def __init__(self, body: Body, known: BlockSums) -> None:
        self._body = body
        self._known = known
        self._checked = 0
        self._ready = memoryview(b"")

    async def receive(self, most: int = -1) -> bytes | memoryview:
        if not self._ready and (wanted := min(_BLOCK, self._known.size - self._checked)):
            block = bytearray()
            while len(block) < wanted:
                if not (data := await self._body.receive(wanted - len(block))):
                    return b""
                block += data
            if xxhash.xxh3_64_intdigest(block) != self._known.sums[self._checked // _BLOCK]:
                raise Fault("checksum", "200 with bytes that do not match its own digest")
            self._checked += wanted
            self._ready = memoryview(block)
        data = self._ready if most < 0 else self._ready[:most]
        self._ready = self._ready[len(data) :]
        return data

    def close(self) -> None:
        self._body.close()
