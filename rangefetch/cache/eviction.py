"""Giving space back: for a write, for a limit, or for another shard. `policy.py` chooses what goes."""

import asyncio
import contextlib
import logging
from dataclasses import dataclass

from rangefetch.cache.catalogs import Catalogs
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.peers import Peers
from rangefetch.cache.policy import Claim, Demand, Policy, Victim
from rangefetch.cache.record import Record
from rangefetch.cache.room import Room
from rangefetch.cache.tally import Cell, Tally
from rangefetch.cache.updates import SegmentUpdates
from rangefetch.ranges import SEGMENT
from rangefetch.stats import Stats

log = logging.getLogger(__name__)

_GIFT = 4  # For each byte that a shard has turned away, since more will come before the next look.


@dataclass
class Eviction:
    _catalogs: Catalogs
    _ledger: Ledger
    _peers: Peers
    _policy: Policy
    _room: Room
    _updates: SegmentUpdates
    _stats: Stats

    def __post_init__(self) -> None:
        self.lock = asyncio.Lock()
        """Held from the choice of a victim until it has gone."""

    async def shrink(self, tally: Tally) -> None:
        """Evict until all shards are within a limit, or nothing more of this one's should go."""
        self._room.update()
        most = tally.total(Cell.SIZE) - tally.limit  # What is counted meanwhile is not in the limit of a disk yet.
        tally.shrinking += 1
        try:
            while most > 0:
                async with self.lock:
                    size = tally.total(Cell.SIZE)
                    if (part := int(min(most, size - tally.limit) * self._peers.share(tally))) <= 0:
                        return
                    victim = self._policy.victim(part, None, Claim.AHEAD, tally.disks)
                    if victim is None and size > tally.pin_limit and self._only_pins_are_left(tally):
                        part = int(size - tally.pin_limit) // sum(map(bool, tally.each(Cell.SIZE))) + 1
                        victim = self._policy.victim(part, None, Claim.AHEAD, tally.disks, floor=True)
                    if victim is None or (freed := await self.evict(victim, tally)) is None:
                        return
                most -= freed
        finally:
            tally.shrinking -= 1

    def _only_pins_are_left(self, tally: Tally) -> bool:
        return self._room.is_counted and not self._peers.best_offer(tally)

    async def give_way(self, tally: Tally) -> None:
        """Make the room that other shards have asked for."""
        peers, givers = self._peers, max(sum(map(bool, tally.each(Cell.OFFER))), 1)
        for count, demand in peers.asked(tally, Cell.TURNED_AWAY):
            await self._give(_GIFT * count // givers, tally, demand)
        for count, _ in peers.asked(tally, Cell.REPEATS):
            await self._give(int(_GIFT * count * peers.share(tally)), tally, None)
        while (part := int(peers.wished(tally) * peers.share(tally))) > 0:
            if await self.evict_oldest(part, tally) is None:
                return

    async def _give(self, amount: int, tally: Tally, demand: Demand | None) -> None:
        """With a `demand`, only what is stale beside that."""
        while amount > 0:
            async with self.lock:
                victim = self._policy.victim(amount, demand, Claim.READ if demand else Claim.REPEAT, tally.disks)
                if victim is None or (freed := await self.evict(victim, tally)) is None:
                    return
            amount -= freed

    async def evict_oldest(self, most: int, tally: Tally, *, floor: bool = False) -> int | None:
        """None if nothing may go, or the disk failed."""
        async with self.lock:
            floor = floor and self._only_pins_are_left(tally)
            victim = self._policy.victim(most, None, Claim.AHEAD, tally.disks, floor=floor)
            return None if victim is None else await self.evict(victim, tally)

    async def evict(self, victim: Victim, tally: Tally) -> int | None:
        """Returns the bytes that were freed for `tally`, or None if the disk failed."""
        ledger, number = self._ledger, victim.start // SEGMENT
        version, volume = ledger.version(victim.version_id), self._room.home(victim.version_id, number)
        if version is None or volume is None or not (volume.is_usable or volume.number in tally.disks):
            return 0
        record = Record(victim.version_id, version.size, "", "")
        if version.held or (not victim.keep and ledger.holds.pages((victim.version_id, number))):
            named = None
            with contextlib.suppress(TimeoutError):
                named = await volume.listing.soon(volume.files.record, victim.version_id, [number])
            message = "%s is pinned or being prefetched, but is evicted because the disk is about to fill"
            log.warning(message, named.url if named else victim.version_id, extra={"event": "pin_evicted"})
        if (freed := await self._updates.evict(record, *victim[1:])) is None:
            return None
        self._stats.evicted += freed
        versions = ledger.versions_of(record.key)
        if any(one.in_catalog for one in versions) and not any(one.allocated for one in versions):
            self._catalogs.drop_record(record)
        return freed if volume.number in tally.disks else 0
