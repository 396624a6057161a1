"""The disks of all shards, taken together: their state, their limits, and where a segment belongs. No I/O."""

import math
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from rangefetch.cache.health import STATES, Health
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.tally import COUNTED, SIZED, UNSIZED, Cell, Tally
from rangefetch.cache.volume import Volume


class Room:
    def __init__(self, volumes: Sequence[Volume], whole: Tally, ledger: Ledger, max_size: int) -> None:
        self.volumes = volumes
        self.whole = whole
        self.place = whole.place
        self.max_size = self.capacity = whole.limit = max_size
        self.overhead = 0
        """What the catalog takes."""
        self.keeps_initial_size = False
        """Whether what the folders held when they were opened may stay, whatever the limits are."""
        self.limited_by_disk = False
        self.is_open = False
        self._ledger = ledger

    @property
    def health(self) -> Health:
        """That of the healthiest disk."""
        if (first := self.volumes[0].health).state == "ok":
            return first
        return min((volume.health for volume in self.volumes), key=lambda health: STATES.index(health.state))

    @property
    def present(self) -> Sequence[Volume]:
        """The disks that count towards the capacity."""
        return [volume for volume in self.volumes if volume.has_pages] or self.volumes

    def update(self) -> None:
        """Follow a change in the settings, or in the state or the free space of a disk."""
        for volume in self.volumes:
            volume.tally.limit = max(volume.health.disk_limit, self._kept(volume))
            volume.tally.pin_limit = volume.health.pin_limit
        on_disks = sum(volume.tally.limit for volume in self.present)
        self.limited_by_disk = on_disks < self.max_size - self.overhead
        self.whole.limit = max(self.max_size - self.overhead, sum(map(self._kept, self.volumes)))
        self.capacity = min(self.whole.limit, on_disks)
        self.whole.disks = tuple(volume.number for volume in self.volumes if volume.is_usable)
        usable = [self.volumes[number] for number in self.whole.disks]
        sized = all(volume.unscanned <= volume.estimates.keys() for volume in usable)
        known = COUNTED if not any(volume.unscanned for volume in usable) else SIZED if sized else UNSIZED
        self.whole.set(Cell.COUNTED, known if self.is_open else UNSIZED)

    def _kept(self, volume: Volume) -> int:
        return volume.tally.total(Cell.INITIAL) if self.keeps_initial_size else 0

    def publish(self, volume: Volume) -> None:
        """Follow a change in the files on a disk."""
        use = self._ledger.disks[volume.number]
        volume.tally.set_size(use.allocated + sum(volume.estimates.values()))
        volume.tally.set(Cell.FILES, use.files)
        self.whole.set_size(sum(each.tally.size for each in self.volumes))
        self.whole.set(Cell.FILES, self._ledger.files)
        self.publish_holds()

    def publish_holds(self) -> None:
        self.whole.set(Cell.HELD, self._ledger.held_space)
        self.whole.set(Cell.HELD_WHOLE, self._ledger.held_bytes)

    @property
    def is_sized(self) -> bool:
        """Whether every shard knows how much it has. Until then, nobody can tell whether there is room."""
        return min(self.whole.each(Cell.COUNTED)[: self.place.shards]) >= SIZED

    @property
    def is_counted(self) -> bool:
        return min(self.whole.each(Cell.COUNTED)[: self.place.shards]) == COUNTED

    def unscanned(self, version_id: str) -> list[Volume]:
        """The disks that may have files in this slot that the ledger does not know."""
        return [volume for volume in self.volumes if version_id[:2] in volume.unscanned]

    def is_scanned(self, version_id: str) -> bool:
        return not any(volume.is_usable for volume in self.unscanned(version_id))

    def home(self, version_id: str, number: int) -> Volume | None:
        """The disk on which the ledger has this segment."""
        part = self._ledger.find(version_id, number)
        return self.volumes[part.disk] if part and part.allocated else None

    def places(self, version_id: str, number: int) -> Sequence[Volume]:
        """The disks that may have this segment, the likeliest first."""
        if not self.place.owns(version_id):
            return self.ranked([volume for volume in self.volumes if volume.has_pages], version_id, number)
        home = self.home(version_id, number)
        return [volume for volume in ([home] if home else self.unscanned(version_id)) if volume.has_pages]

    def ranked(self, volumes: Sequence[Volume], version_id: str, number: int) -> Sequence[Volume]:
        """Each disk comes first for a share of all segments that follows its limit, in every process alike."""

        def distance(volume: Volume) -> float:
            drawn = xxh3_64_intdigest(f"{version_id}.{number}.{volume.number}".encode())
            return -math.log((drawn + 1) / 2**64) / (volume.tally.limit + 1)

        return sorted(volumes, key=distance) if len(volumes) > 1 else volumes
