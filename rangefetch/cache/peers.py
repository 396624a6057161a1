"""How shards get room from each other. Each can evict only its own pages, and all keep to one limit. No I/O.

Every shard's policy runs on one clock: the bytes that all have READ. Each makes an OFFER, which says how little use
its next victim is. When room is needed, it is the turn of those whose offer is near the best.

- A shard whose job or plan waits for room publishes a WISH, until it has had enough.
- Readers wait for no other shard. Their shard counts the bytes that it TURNED_AWAY, and says what they were reading.
  A shard that has something stale by that measure gives it up. For REPEATS, it need not be stale.
"""

import math
from collections.abc import Iterator

from rangefetch.cache.policy import Demand, Policy
from rangefetch.cache.room import Room
from rangefetch.cache.tally import Cell, Tally
from rangefetch.clock import Clock

_WISH_LASTS = 1.0
_MOST_SPARE = 1 << 30
_CLOCK_STEP = 0.01


class Peers:
    def __init__(self, room: Room, policy: Policy, clock: Clock) -> None:
        self.exist = room.place.shards > 1
        self.tallies = [room.whole, *(volume.tally for volume in room.volumes)]
        self._room = room
        self._whole = room.whole
        self._number = room.place.number
        self._policy = policy
        self._now = clock.now
        self._read, self._read_elsewhere = 0, self._whole.total(Cell.READ)
        self._sync_at = self._sync_after = 0.0
        self._wished_at: dict[Tally, float] = {}
        self._seen: dict[tuple[Tally, Cell], list[float]] = {}

    def note_read(self, count: int) -> None:
        self._read += count
        self._whole.set(Cell.READ, self._read)
        if self._read >= self._sync_after or self._now() >= self._sync_at:
            self._sync()

    def _sync(self) -> float:
        """Add the others' reads to the policy's clock. Returns how far that is ahead of the sum in the table."""
        elsewhere = self._whole.total(Cell.READ) - self._read
        self._policy.clock += max(elsewhere - self._read_elsewhere, 0)  # A new shard counts from zero.
        self._read_elsewhere, self._sync_at = elsewhere, self._now() + _CLOCK_STEP
        self._sync_after = self._read + self._room.capacity / 1024 / self._room.place.shards
        return self._policy.clock - elsewhere - self._read

    def publish(self) -> None:
        """Renew the offers, and end the wishes that have not been made again."""
        self._sync()
        for tally in self.tallies:
            tally.set(Cell.OFFER, self._policy.offer(tally.disks))
            if self._now() - self._wished_at.get(tally, math.inf) > _WISH_LASTS:
                del self._wished_at[tally]
                tally.set(Cell.WISH, 0)

    def best_offer(self, tally: Tally) -> float:
        tally.set(Cell.OFFER, self._policy.offer(tally.disks))
        return max(tally.each(Cell.OFFER))

    def share(self, tally: Tally) -> float:
        """The part of an excess that this shard should evict. It is 0 when it is the turn of others."""
        if not self.exist or not (best := self.best_offer(tally)):
            return 1.0
        in_turn = [2 * offer >= best for offer in tally.each(Cell.OFFER)]
        return in_turn[self._number] / max(sum(in_turn), 1)

    def wish(self, tally: Tally) -> None:
        """Ask for the room that is claimed, and some to spare, so that the next writes need not wait."""
        self._wished_at[tally] = self._now()
        tally.set(Cell.WISH, min(min(tally.limit, self._room.capacity) // 64, _MOST_SPARE) + 1)

    def renew_wishes(self) -> None:
        self._wished_at = dict.fromkeys(self._wished_at, self._now())

    def wished(self, tally: Tally) -> int:
        """How much more must go for all wishes to be met."""
        spare = int(max(tally.each(Cell.WISH)))
        return spare and tally.excess() + spare

    @property
    def are_wishing(self) -> bool:
        return self.exist and any(tally.total(Cell.WISH) for tally in self.tallies)

    def ask(self, tally: Tally, kind: Cell, count: int, demand: Demand) -> None:
        ahead = self._sync()
        tally.set(Cell.LAST_LAP, demand.last_lap and demand.last_lap - ahead + 0.5)  # So that only "never" is 0.
        tally.set(Cell.LAP_BEFORE, demand.lap_before and demand.lap_before - ahead + 0.5)
        tally.set(Cell.CORPUS, demand.corpus)
        tally.add(kind, count)

    def asked(self, tally: Tally, kind: Cell) -> Iterator[tuple[int, Demand]]:
        """What each other shard has asked for since the last call, and for the sake of what."""
        counts = tally.each(kind)
        before, self._seen[tally, kind] = self._seen.get((tally, kind), counts), counts
        for number, (count, seen) in enumerate(zip(counts, before, strict=True)):
            if count > seen and number != self._number:
                ahead = self._sync()
                last, earlier, corpus = (tally.each(at)[number] for at in (Cell.LAST_LAP, Cell.LAP_BEFORE, Cell.CORPUS))
                yield int(count - seen), Demand(last and last + ahead, earlier and earlier + ahead, int(corpus))
