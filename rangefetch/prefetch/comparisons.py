"""Comparing the objects of which a job fetches every byte with their digests."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from rangefetch.engine.verifier import TRIES
from rangefetch.errors import Error
from rangefetch.prefetch.context import PrefetchContext
from rangefetch.prefetch.pool import Pool
from rangefetch.prefetch.work import Comparison, JobWork, SizedObject

_AT_ONCE = 8


@dataclass
class Verification:
    under_way: bool = False
    done_bytes: int = 0
    total_bytes: int = 0


@dataclass
class Comparisons:
    _context: PrefetchContext
    _work: JobWork
    _leave_out_of_pin: Callable[[set[str]], Awaitable[None]] | None

    def __post_init__(self) -> None:
        self.progress = Verification()

    async def prepare(self) -> None:
        """Learn the digests of the objects that have been counted since the last time."""
        async with self._work.pool() as pool:
            for number, item in self._work.sound().items():
                if item.comparison is None and item.total >= item.size:
                    await pool.start(0, self._prepare, number, item)

    async def _prepare(self, number: int, item: SizedObject) -> None:
        work, verifier, listed = self._work, self._context.verifier, self._work.read_list.digests.get(number, ())
        try:
            if handle := await work.handle(number):
                await verifier.describe(handle, work.reader(work.target(number)))
                verifier.sum_pieces(handle, listed)
                item.comparison = Comparison(due=bool(handle.digests or listed))
                work.progress.uncompared += handle.lacks_digests and not listed
        except Error as error:
            work.fail(number, error)

    async def compare(self) -> bool:
        """Compare the objects that are fully cached. True if any did not match, and gets another try."""
        await self.prepare()
        cached = {number: item for number, item in self._work.sound().items() if not item.missing}
        due = [(n, item, item.comparison) for n, item in cached.items() if item.comparison and item.comparison.due]
        self.progress.under_way, self.progress.done_bytes = bool(due), 0
        self.progress.total_bytes = sum(item.size for _, item, _ in due)
        async with Pool(_AT_ONCE, self._context.clock) as pool:
            for one in due:
                await pool.start(0, self._compare, *one)
        self.progress.under_way = False
        return any(comparison.due and number not in self._work.progress.failures for number, _, comparison in due)

    async def _compare(self, number: int, item: SizedObject, comparison: Comparison) -> None:
        work, verifier, versions = self._work, self._context.verifier, self._context.versions
        try:
            if (handle := await work.handle(number)) is None:
                return
            reader = work.reader(target := work.target(number))
            error = await verifier.compare(handle, reader, work.read_list.digests.get(number, ()))
            comparison.due, comparison.cause = error is not None, str(error or "")
            if error is not None:
                comparison.mismatches += 1
                if self._leave_out_of_pin and item.key in versions.pinned and not versions.offline:
                    await self._context.reads.probe(target, reader)  # The pin may have the only copy.
                    await self._leave_out_of_pin({item.key})
                    await verifier.distrust(handle, reader.caller)
                if comparison.mismatches >= TRIES or item.key in versions.pinned or versions.offline:
                    raise error
        except Error as error:
            work.fail(number, error)
        self.progress.done_bytes += item.size

    def close(self) -> None:
        for item in self._work.items.values():
            self._context.verifier.forget_pieces(item.version_id)
