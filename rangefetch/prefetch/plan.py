"""A plan, as the coordinator knows it. Every shard has all its reads, and follows those of its own objects."""

import asyncio
import logging
from typing import Literal

from rangefetch.errors import Error
from rangefetch.prefetch.context import PrefetchContext
from rangefetch.prefetch.following import LOOKAHEAD, PlanParts, PlanProgress
from rangefetch.protocol.messages import JobInfo
from rangefetch.protocol.pieces import Piece

log = logging.getLogger(__name__)

_IDLE = 3600.0  # A plan that no read has followed for this long expires.
_UNATTENDED = 15.0  # An attended plan expires instead when its sender has been silent for this long.
_ASKED_EVERY = 1.0


class Plan:
    def __init__(self, context: PrefetchContext, id: str, name: str, owner: str, *, attended: bool) -> None:
        self.id, self.name, self.owner = id, name, owner
        self.state: Literal["running", "done", "cancelled", "expired"] = "running"
        """An expired plan was lost through nobody's wish, so its sender may make it again."""
        self.created = context.clock.wall()
        self.followed_at = self._heard_at = context.clock.now()
        self._attended = attended
        self._context, self._siblings = context, context.siblings
        self._parts = [PlanProgress()]
        self._receiving = asyncio.Lock()
        for shard in self._siblings.shards:
            self._siblings.tell(shard, PlanParts.begin, id)
        self._task = context.tasks.spawn("plan", self._watch())
        self._task.add_done_callback(lambda _: self._end("expired"))

    @property
    def live(self) -> bool:
        return self.state == "running"

    @property
    def unreached(self) -> int:
        """The shard that the reader was last heard of in knows best."""
        return min(self._parts, key=lambda part: (part.idle_for, part.unreached)).unreached

    @property
    def weight(self) -> int:
        return max(part.weight for part in self._parts)

    def describe(self) -> JobInfo:
        parts = self._parts
        return {
            "id": self.id,
            "kind": "plan",
            "name": self.name,
            "state": self.state,
            "created": self.created,
            "owner": self.owner,
            "reads": parts[0].reads,
            "position": parts[0].reads if self.state == "done" else self._position,
            "fetched_bytes": sum(part.fetched for part in parts),
            "failures": sum(part.failures for part in parts),
            "wants_more": any(part.is_lost for part in parts) or self.unreached < LOOKAHEAD,
        }

    @property
    def _position(self) -> int:
        return min(self._parts, key=lambda part: (part.idle_for, -part.position)).position

    def note_sender(self) -> None:
        self._heard_at = self._context.clock.now()

    async def receive(self, piece: Piece) -> None:
        self.note_sender()
        async with self._receiving:
            try:
                await self._siblings.each(PlanParts.receive, self.id, piece)
            except Error:  # The plan names a URL that no shard can read.
                self.cancel()
                raise
            finally:
                await self.refresh()

    async def refresh(self) -> None:
        parts = await self._siblings.each(PlanParts.progress, self.id, self._position) if self.live else []
        if not all(parts):  # A shard has died.
            self._end("expired")
        elif self.live:
            self._parts = [part for part in parts if part]
            self.followed_at = self._context.clock.now() - min(part.idle_for for part in self._parts)
            if any(part.is_done for part in self._parts):
                self._end("done")

    async def _watch(self) -> None:
        now = self._context.clock.now
        while now() < (self._heard_at + _UNATTENDED if self._attended else self.followed_at + _IDLE):
            await asyncio.sleep(_ASKED_EVERY)
            await self.refresh()
        why = "its sender has gone" if self._attended else "no read has followed it for an hour"
        log.info("plan %s has expired: %s", self.id, why)
        self._end("expired")

    def cancel(self) -> None:
        self._end("cancelled")

    def _end(self, state: Literal["done", "cancelled", "expired"]) -> None:
        if self.live:
            self.state = state
            self._task.cancel()
            for shard in self._siblings.shards:
                self._siblings.tell(shard, PlanParts.end, self.id)
