"""The daemon's network: small replies are received in the main process, and large ones by workers.

Workers start when there is bulk work, and end when there has been none for a while. Until they are ready, and
whenever they are full, the main process does their work.
"""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from pathlib import Path

from rangefetch import buffers
from rangefetch.cache.disk import PageWrite
from rangefetch.clock import Clock
from rangefetch.origin.http.client import HttpClient
from rangefetch.origin.http.dialer import Dialer
from rangefetch.origin.http.network import Outgoing, Passed, Response
from rangefetch.stats import Stats
from rangefetch.tasks import Tasks
from rangefetch.workers.link import ARENA
from rangefetch.workers.process import WorkerProcess

log = logging.getLogger(__name__)

_BULK = 256 * 1024
_START_AFTER = 32 * 1024 * 1024
# Counted in the pool's own ticks, so that a pause of the whole daemon is held against no worker.
_TICK = 1.0
_IDLE_TICKS = 30
_SILENT_TICKS = 5
_STARTING_TICKS = 60


class WorkerPool:
    def __init__(self, count: int, ca_file: Path | None, clock: Clock, stats: Stats, tasks: Tasks) -> None:
        self._count = count
        self._ca_file = ca_file
        self._now = clock.now
        self._stats = stats
        self._tasks = tasks
        self._http = HttpClient(Dialer(ca_file))
        self._workers: dict[buffers.Arena, WorkerProcess] = {}
        self._arena: buffers.Arena | None = None
        self._demand = 0
        self._idle_ticks = 0
        self._start_pause = self._start_at = 0.0
        self._starting: asyncio.Task[None] | None = None
        self._timer: asyncio.TimerHandle | None = None
        self._writes = 0
        self._wrote_at = 0.0

    @property
    def running(self) -> int:
        return self._stats.workers

    def trust(self, ca_file: Path | None, dialer: Dialer) -> None:
        """`dialer` has loaded the file for this process. The workers load it themselves."""
        self._ca_file = ca_file
        self._http.use(dialer)
        for worker in self._workers.values():
            worker.trust(ca_file)

    def get(self, request: Outgoing, *, fresh: bool = False, expected: int = 0) -> Awaitable[Response]:
        memory = None
        if expected >= _BULK:
            self._note_demand(expected)
            # A hedge stays here, in case it is the worker that has stalled.
            ready = [] if fresh else [worker for worker in self._workers.values() if worker.ready]
            worker = min(ready, key=lambda worker: worker.load, default=None)
            if worker is not None and (memory := worker.arena.take(expected)):
                return worker.get(request, memory)
            self._arena = self._arena or buffers.Arena(ARENA)
            memory = self._arena.take(expected)
        return self._http.get(request, fresh=fresh, into=memory)

    def pass_on(self, request: Passed, go_on: Callable[[], None]) -> Awaitable[Response]:
        return self._http.pass_on(request, go_on)

    @property
    def busy_for(self) -> float:
        return self._now() - self._wrote_at if self._writes else 0.0

    def has(self, data: bytes | memoryview) -> bool:
        return bool(self._workers) and buffers.arena_of(data) in self._workers

    def write(self, order: PageWrite, data: bytes | memoryview) -> asyncio.Future[int]:
        arena = buffers.arena_of(data)
        assert arena is not None
        if not self._writes:
            self._wrote_at = self._now()
        self._writes += 1
        written = self._workers[arena].write(order, memoryview(data))
        written.add_done_callback(self._written)
        return written

    def _written(self, _: object) -> None:
        self._writes -= 1
        self._wrote_at = self._now()

    def _note_demand(self, count: int) -> None:
        self._demand, self._idle_ticks = self._demand + count, 0
        self._timer = self._timer or asyncio.get_running_loop().call_later(_TICK, self._tick)
        wanted = self._demand >= _START_AFTER and len(self._workers) < self._count and self._now() >= self._start_at
        if wanted and (self._starting is None or self._starting.done()):
            self._starting = self._tasks.spawn("workers", self._start())

    async def _start(self) -> None:
        for _ in range(self._count - len(self._workers)):
            try:
                worker = WorkerProcess(self._ca_file, self._count_ready, self._ended)
                self._workers[worker.arena] = worker
                await worker.connect()
            except OSError as error:
                log.warning("a worker cannot be started: %s", error.strerror, extra={"event": "worker_lost"})
                return self._pause_starts(longer=True)

    def _count_ready(self) -> None:
        self._stats.workers = sum(worker.ready for worker in self._workers.values())
        self._arena = None  # What this process has used for their work is freed with its last reply.

    def _pause_starts(self, *, longer: bool) -> None:
        self._start_pause = min(2 * self._start_pause + 1, 60.0) if longer else 0.25
        self._start_at = self._now() + self._start_pause

    def _ended(self, worker: WorkerProcess) -> None:
        if self._workers.pop(worker.arena, None):
            self._count_ready()
            self._stats.workers_lost += 1
            how = "stopped answering" if worker.silent > _SILENT_TICKS else "died"
            log.warning(
                "worker %d %s; its requests are sent again", worker.process.pid, how, extra={"event": "worker_lost"}
            )
            self._pause_starts(longer=not worker.ready)

    def _tick(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_TICK, self._tick)
        self._idle_ticks = 0 if any(worker.load for worker in self._workers.values()) else self._idle_ticks + 1
        if self._idle_ticks >= _IDLE_TICKS:
            return self._end_workers()
        for worker in list(self._workers.values()):
            worker.ping()
            if worker.silent > (_SILENT_TICKS if worker.ready else _STARTING_TICKS):
                worker.kill()

    def _end_workers(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        workers, self._workers = self._workers, {}
        self._timer, self._arena, self._demand, self._stats.workers = None, None, 0, 0
        for worker in workers.values():
            worker.kill()

    def close(self) -> None:
        self._end_workers()
        self._http.close()
