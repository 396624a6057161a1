"""An origin's health that all of the daemon's processes share, so that the origin sees one daemon.

Each process works on its own copy by the rules of `health.py`. It writes a field to the table when it changes it, and
takes over the others' changes before it decides anything. The latest write of a field wins. Times in the table are by
`Clock.elapsed`, which all processes have in common.

No process can wake another, so a shard whose requests wait looks at the table again and again. It leaves a slot for
each shard whose first request has waited longer, and only the longest waiter probes an origin that is down. Two shards
that take the last slot in the same microseconds can each pass the limit by one.
"""

import asyncio
from collections.abc import Sequence

from xxhash import xxh3_64_intdigest

from rangefetch.clock import Clock
from rangefetch.origin.faults import Fault
from rangefetch.origin.health import ORIGIN_WIDE, SILENT_AFTER, OriginHealth
from rangefetch.shared_table import ORIGIN_ROWS, SharedTable
from rangefetch.stats import OriginStats

# The fields, each with the least change that is worth telling.
_NUMBERS = dict.fromkeys(("_limit", "_ceiling", "_wary", "_failures", "_reason", "job_failed_at"), 0.0) | {
    "_best": 1e-4
}
_TIMES = dict.fromkeys(("_not_before", "_paused_until", "_failing_since", "_ceiling_at", "_throttled_at"), 0.0)
_TIMES |= {"slow_at": 0.0, "left_at": 0.0, "answered_at": 0.1}

# An origin's rows. After these, each field has one for its value and one for when it was written.
_KEY, _CHANGED_AT, _ACTIVE, _TICKET, _LOOKED_AT, _FIELDS = range(6)
_ROW_OF = {name: _FIELDS + 2 * number for number, name in enumerate(_NUMBERS | _TIMES)}
_GRAIN = _NUMBERS | _TIMES
_PLACES = ORIGIN_ROWS[:: _FIELDS + 2 * len(_ROW_OF)][:-1]
_TRIED_PLACES = 32

_REASONS = sorted(ORIGIN_WIDE)
_RANK = 1e9  # A ticket is a rank and a time in one number, and the lowest is served first.
_LOOK_EVERY, _IN_A_PAUSE = 0.002, 0.05
_FROZEN_AFTER = 1.0


def find_rows(table: SharedTable, key: str) -> int | None:
    """The first of an origin's rows, which stay its own. None if the table is full."""
    mark = (xxh3_64_intdigest(key.encode(errors="replace")) >> 12) + 1
    places = [_PLACES[(mark + step) % len(_PLACES)] for step in range(_TRIED_PLACES)]
    marks = {first: table.row(first + _KEY) for first in places}
    for first in [one for one in places if mark in marks[one]] or [one for one in places if not any(marks[one])]:
        table.set(first + _KEY, mark)
        return first
    return None


class _Told:
    """A field whose changes go to the table. With no `__get__`, it is read as fast as any attribute."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __set__(self, health: "SharedHealth", value: float) -> None:
        vars(health)[self._name] = value
        health.tell(self._name, value)


class SharedHealth(OriginHealth):
    def __init__(
        self, label: str, counts: OriginStats, most: int, deadline: float, clock: Clock, table: SharedTable, first: int
    ) -> None:
        self._table, self._first = table, first
        self._told: dict[str, float] = {}
        """What the table has of each field, once it has been given its first value."""
        self._written_at = dict.fromkeys(_ROW_OF, 0.0)
        self._changes: Sequence[float] = ()
        self._reason = -1.0
        """Which of `_REASONS` the latest fault had."""
        super().__init__(label, counts, most, deadline, clock)
        self._catch_up()

    def tell(self, name: str, value: float) -> None:
        told = self._told.setdefault(name, value)
        if value != told and abs(value - told) >= _GRAIN[name]:
            self._told[name], at = value, self._elapsed()
            self._write(name, value + at - self._now() if name in _TIMES else value, at)
            self._table.set(self._first + _CHANGED_AT, at)

    def _write(self, name: str, value: float, at: float) -> None:
        self._table.set(row := self._first + _ROW_OF[name], value)
        self._table.set(row + 1, at)
        self._written_at[name] = at

    def _catch_up(self) -> None:
        table, first = self._table, self._first
        if (changes := table.row(first + _CHANGED_AT)) == self._changes:
            return
        self._changes = changes
        for name, row in _ROW_OF.items():
            if (at := max(times := table.row(first + row + 1))) > self._written_at[name]:
                value = table.row(first + row)[times.index(at)]
                self._write(name, value, at)  # The copy outlives the shard that wrote it.
                value -= self._elapsed() - self._now() if name in _TIMES else 0.0
                vars(self)[name] = self._told[name] = value
        if self._reason >= 0 and (reason := _REASONS[int(self._reason)]) != getattr(self.last_fault, "reason", ""):
            self.last_fault = Fault(reason, f"a fault of another request ({reason})")

    def _count_others(self) -> None:
        self._catch_up()
        active = self._table.row(self._first + _ACTIVE)
        self._elsewhere = int(sum(active) - active[self._table.place.number])

    @property
    def down(self) -> bool:
        self._catch_up()
        return super().down

    @property
    def silent(self) -> bool:
        self._catch_up()
        return super().silent and self._now() - self.answered_at > SILENT_AFTER

    @property
    def slow(self) -> bool:
        self._catch_up()
        return super().slow

    @property
    def ready(self) -> bool:
        self._catch_up()
        return super().ready

    def take_slot(self, rank: int, now: float) -> asyncio.Future[None] | None:
        self._count_others()
        return super().take_slot(rank, now)

    def _occupy(self, now: float) -> None:
        super()._occupy(now)
        self._table.set(self._first + _ACTIVE, self._active)

    def leave_slot(self) -> None:
        self._table.set(self._first + _ACTIVE, self._active - 1)
        super().leave_slot()

    def _admit(self) -> None:
        """No other process can wake this one, so it keeps looking for as long as any request waits."""
        super()._admit()
        self._table.set(self._first + _TICKET, ticket := self._ticket())
        self._table.set(self._first + _LOOKED_AT, self._elapsed())
        if ticket:
            self._admit_in(min(max(self._not_before - self._now(), _LOOK_EVERY), _IN_A_PAUSE))

    def _ticket(self) -> float:
        """That of the first request that waits here, or 0."""
        return next((rank * _RANK + queue[0][1] for rank, queue in enumerate(self._queues) if queue), 0.0)

    def _has_room(self, rank: int, reserved: int = 0) -> bool:
        """A slot is left for each process that is ahead. Only the first of all may probe an origin that is down."""
        table, own, alive = self._table, self._ticket(), self._elapsed() - _FROZEN_AFTER
        table.set(self._first + _TICKET, own)
        waiting = zip(table.row(self._first + _TICKET), table.row(self._first + _LOOKED_AT), strict=True)
        ahead = sum(0 < ticket < own and looked_at > alive for ticket, looked_at in waiting)
        self._count_others()  # After the tickets: a shard that has probed tells the next pause before its next ticket.
        return not (ahead and self.down) and super()._has_room(rank, reserved + ahead)

    def answered(self, latency: float | None, now: float) -> None:
        self._catch_up()
        super().answered(latency, now)

    def failed(self, fault: Fault) -> None:
        self._count_others()
        if fault.reason in ORIGIN_WIDE:
            self._reason = _REASONS.index(fault.reason)
        super().failed(fault)

    def leave_alone(self, seconds: float) -> None:
        self._catch_up()
        super().leave_alone(seconds)

    def may_hedge(self, wanted: int, stalled_for: float, tried_at: float) -> bool:
        self._catch_up()
        self.replied_at = max(self.replied_at, self.answered_at)
        return super().may_hedge(wanted, stalled_for, tried_at)


for _name in _ROW_OF:
    setattr(SharedHealth, _name, _Told(_name))
