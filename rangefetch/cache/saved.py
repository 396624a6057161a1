"""Pins and jobs, with a copy on every disk, so that no one disk's loss takes them.

Each change has a time, and of a file's copies the latest counts. A removal is noted too, with its time, so that a disk
which missed it cannot bring the file back.
"""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, TypeVar

from rangefetch.cache.disk import DISK_TIMEOUT
from rangefetch.cache.saved_copy import SavedCopy
from rangefetch.cache.saved_copy import SavedFile as SavedFile
from rangefetch.cache.volume import Volume
from rangefetch.clock import Clock
from rangefetch.tasks import unobserved

T = TypeVar("T")

_MOST_ENDED = 2048


class SavedFolder:
    """Changes reach each disk in the order in which they were asked for. The disks never make a method raise."""

    def __init__(self, name: str, volumes: Sequence[Volume], clock: Clock) -> None:
        self.newer: set[str] = set()
        """The names of the files that have a newer format."""
        self._copies = [SavedCopy(one.store.root / name, one.health, one.saving, self.newer) for one in volumes]
        self._notes = [SavedCopy(one.store.root / "ended", one.health, one.saving, set()) for one in volumes]
        self._note = f"{name}.saved"
        self._volumes = volumes
        self._ended: dict[str, int] = {}
        self._wall = clock.wall
        self._time = 0
        self._under_way: set[asyncio.Task[Any]] = set()

    async def load(self) -> dict[str, SavedFile]:
        """It also brings every disk up to date."""
        for notes in (await self._on_each(lambda disk: self._notes[disk].load())).values():
            for name, ended in notes[self._note].file.fields.items() if self._note in notes else ():
                self._ended[name] = max(ended, self._ended.get(name, 0))
        found = await self._on_each(lambda disk: self._copies[disk].load())
        copies = sorted((item for files in found.values() for item in files.items()), key=lambda item: item[1].time)
        latest = {name: file for name, file in sorted(dict(copies).items()) if file.time > self._ended.get(name, -1)}
        asked_at = self._time = max(self._time, *self._ended.values(), *(file.time for file in latest.values()), 0)

        async def mend(disk: int) -> None:
            files = found.get(disk, latest)
            for name in sorted({*files, *latest}):
                if self._time != asked_at:  # A later change must not be undone. The next load does the rest.
                    return
                if name not in latest:
                    await self._copies[disk].remove(name)
                elif name not in files or files[name].time < latest[name].time:
                    made, (fields, data) = latest[name]
                    await self._copies[disk].save(name, made, fields, [data])
            if self._ended and len(self._copies) > 1:
                await self._notes[disk].save(self._note, 0, dict(self._ended))

        await self._on_each(mend)
        return {name: dated.file for name, dated in latest.items()}

    async def save(self, name: str, fields: Any, data: Sequence[bytes] = ()) -> bool:
        """If it fails, it is tried again by `catch_up`, and before each later save, which may depend on it."""
        now = self._next_time()
        return any((await self._on_each(lambda disk: self._copies[disk].save(name, now, fields, data))).values())

    async def catch_up(self) -> None:
        async def catch_up(disk: int) -> None:
            if not self._volumes[disk].saving.stuck:
                await self._copies[disk].catch_up()
                await self._notes[disk].catch_up()

        await self._on_each(catch_up)

    async def remove(self, name: str) -> bool:
        now = self._next_time()

        async def remove(disk: int) -> bool:
            if removed := await self._copies[disk].remove(name):
                self._ended = dict(sorted((self._ended | {name: now}).items(), key=lambda item: item[1])[-_MOST_ENDED:])
                await self._notes[disk].save(self._note, 0, dict(self._ended))
            return removed

        return any((await self._on_each(remove)).values())

    def _next_time(self) -> int:
        self._time = max(self._time + 1, int(self._wall() * 1e6))
        return self._time

    async def _on_each(self, action: Callable[[int], Coroutine[Any, Any, T]]) -> dict[int, T]:
        """The results by disk. One that is stuck is not waited for, unless no other can stand in for it."""
        if len(self._volumes) == 1:
            return {0: await action(0)}
        tasks = [unobserved(asyncio.ensure_future(action(volume.number))) for volume in self._volumes]
        for task in tasks:
            self._under_way.add(task)
            task.add_done_callback(self._under_way.discard)
        while waiting := [volume for volume in self._volumes if not tasks[volume.number].done()]:
            stood_in = any(volume.is_usable and volume not in waiting for volume in self._volumes)
            if stood_in and all(volume.saving.stuck for volume in waiting):
                break
            pending = [tasks[volume.number] for volume in waiting]
            await asyncio.wait(pending, timeout=DISK_TIMEOUT, return_when=asyncio.FIRST_COMPLETED)
        return {disk: task.result() for disk, task in enumerate(tasks) if task.done()}
