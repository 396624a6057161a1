"""Giving a reader the right version of an object: when to ask the origin, and how long to wait for its answer."""

import asyncio
import math
from collections.abc import Awaitable, Callable
from functools import partial

from rangefetch.engine import locked
from rangefetch.engine.checks import BRIEF_WAIT, Check, Conclude, Expected
from rangefetch.engine.context import EngineContext
from rangefetch.engine.current import CurrentVersions
from rangefetch.engine.fetches import Fetches
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.names import learn_names
from rangefetch.engine.reader import Reader
from rangefetch.engine.run_versions import RunVersions
from rangefetch.engine.small_files import SmallFiles
from rangefetch.engine.state import Hold, ObjectState, Phase, Verdict
from rangefetch.errors import Denied, Error, NotFound, ObjectChanged
from rangefetch.origin.attempt import Again
from rangefetch.origin.backend import Demand
from rangefetch.origin.faults import ARCHIVED, OTHER_BYTES, fault_of
from rangefetch.origin.retry import Progress
from rangefetch.origin.target import Target
from rangefetch.origin.version import ProbeResult, Validator, Version
from rangefetch.ranges import PAGE, SMALL_OBJECT, Span, page_ceil, page_floor, segment_end
from rangefetch.stats import charge
from rangefetch.tasks import SingleFlight

_FIRST_PAGE = (0, PAGE)
_ONE_BYTE = (1, 2)  # Not the first, which a probe takes for the start of the first page.
_WORTH_A_SWEEP = 2.0  # With a shorter --revalidate, a listing is out of date before it is of use.


class Versions(CurrentVersions):
    def __init__(self, context: EngineContext) -> None:
        super().__init__(context, Fetches(context, self._review_fetch))
        self._checks = SingleFlight[Check]()
        self.small_files = SmallFiles()
        self.before_check: Callable[[Target, Reader, float], Awaitable[None]] = lambda *_: asyncio.sleep(0)
        """`Sweeps.before_check`, once that exists."""

    async def open(
        self, target: Target, reader: Reader, start: int, end: int, *, will_read: bool = False, name: str = ""
    ) -> ObjectHandle:
        """The current version. For a new object, the request that learns it fetches the start of this span.

        A caller that `will_read` from `start` before it uses anything else may get a version that is due for a check.
        That read then has to fetch, and fails with ObjectChanged if the version is not current. A reader that has
        read the version `name` gets another only once the origin has been believed.
        """
        if reader.run is not None:
            return await self._open_for_run(target, reader, reader.run, (start, end), name)
        return await self._open(target, reader, start, end, will_read, name)

    async def _open(
        self, target: Target, reader: Reader, start: int, end: int, will_read: bool, name: str
    ) -> ObjectHandle:
        handle = await self.stored(target)
        name = "" if name in self._left_at or self.offline else name
        if handle is None or (handle.version.private and not reader.privileged):
            first = page_floor(start)
            last = min(max(page_ceil(end), first + PAGE), first + SMALL_OBJECT, segment_end(first))
            handle = await self._learn(target, reader, (first, last), "" if handle else name)
        else:
            self._note_use(handle, target, reader)
            if not handle.state.may_serve(self._clock.elapsed()):
                handle = await self._revalidate(handle, reader, start if will_read and start < end else None)
        return await self._find_named(handle, reader, name) if name and not handle.is_called(name) else handle

    async def version_of(self, target: Target, reader: Reader) -> Version:
        """As `open`, for any shard, which needs no more than the version's labels."""
        if not self._siblings.place.owns(target.key):
            return await self._siblings.call(
                self._siblings.place.owner(target.key), Versions.version_of, target, reader
            )
        return (await self.open(self._origins.registry.resolver.latest(target), reader, 0, PAGE)).version

    async def cached_size(self, key: str) -> int:
        """As `Cache.size_of`, for any shard."""
        place = self._siblings.place
        return (
            self._cache.size_of(key)
            if place.owns(key)
            else await self._siblings.call(place.owner(key), Versions.cached_size, key)
        )

    def _note_use(self, handle: ObjectHandle, target: Target, reader: Reader) -> None:
        if reader.own is not None and not handle.target.replicas[0].revision:
            handle.target = target  # What is fetched ahead of any reader uses the latest signature.
        self.handles.move_to_end(target.key)

    async def _open_for_run(
        self, target: Target, reader: Reader, run: RunVersions, span: Span, name: str
    ) -> ObjectHandle:
        """The version that the run has read before, or else the one that the origin has now."""
        while not (kept := run.version_of(target.key)):
            handle = await self._open_fresh(target, reader, run, span, name)
            if not run.version_of(target.key):
                if run.writes_lock:
                    run.record("read", (target.locked or locked.file_of(target, handle.version)).to_json())
                run.keep(handle.record.version_id)
            if handle.is_called(run.version_of(target.key)):
                return handle
        current = await self.stored(target)
        found = current if current and current.is_called(kept) else await self.replaced(target, kept)
        if found is not None and (reader.privileged or not found.version.private):
            if found is current:
                self._note_use(found, target, reader)
            return found
        try:
            current = await self._open(target, reader, *span, False, kept)
        except NotFound as error:
            raise self.lost_to_run(target, None, error) from None
        if not current.is_called(kept):
            raise self.lost_to_run(target, None, ObjectChanged(f"{target}: it has been replaced."))
        return current

    async def _open_fresh(
        self, target: Target, reader: Reader, run: RunVersions, span: Span, name: str
    ) -> ObjectHandle:
        """For a run's first read. What the run's own job, plan or listing has confirmed is fresh."""
        self._siblings.require(target.key)
        has_parent = self._origins.registry.parent is not None  # Its word may be as old as its own --revalidate.
        if has_parent and await self.stored(target) is None:
            await self._open(target, reader, *span, False, name)
        while (handle := await self.stored(target)) and not handle.state.fixed:
            if handle.state.written_at is not None:
                await self.await_verdict(handle, reader)
                continue
            if has_parent or not (handle.confirmed_for == run.began or run.has_listed(handle.record.version_id)):
                await self.before_check(target, reader, run.began)
                checked = await self._verdict_if_quick(handle, reader, self._clock.wall() - run.began)
                charge("unconfirmed", checked is None)
            break
        return await self._open(target, reader, *span, False, name)

    def lost_to_run(self, target: Target, kept: ObjectHandle | None, error: Error) -> Error:
        """The error for a run whose version is gone. It is no 404, which some loaders take for zeros."""
        current = self.known(target.key)
        had = f"read it as {kept.version}" if kept else "has read an earlier version"
        now = f", and the origin now has {current.version}" if current and current is not kept else ""
        kind = type(error) if isinstance(error, ObjectChanged) else ObjectChanged
        return kind(f"{error} This run {had}{now}.").because("changed")

    async def _learn(self, target: Target, reader: Reader, span: Span, name: str) -> ObjectHandle:
        """An object that a lock or a reader names has existed, so a refusal must last to be believed."""
        demand, expected = Demand(reader.urgent, reader.pays, reader.via, reader.privileged), None
        wants_all = not span[0] and (reader.urgent or span[1] > PAGE)  # A job asks for a page until it may have more.
        if (file := target.locked) is not None:
            fits, span = partial(locked.is_locked_version, file, target), _FIRST_PAGE
            expected = Expected(self._new_state(target), fits, locked.version_of(file))
        elif name:
            expected = Expected(ObjectState(self._context.timing), lambda _: True)
        if wants_all and self.small_files.is_likely(target):
            demand, span = demand._replace(expects_small=True), (0, SMALL_OBJECT)

        def check(page: int | None) -> Check:
            return self._check(target, demand, (name, page), expected, span, partial(self._conclude, None, name))

        since, shared = self._clock.now(), check(None)
        joined = shared.progress.waiters > 0
        if not await shared.finish(reader, target, lambda: 0 if joined and shared.fails_on_its_range() else math.inf):
            await (shared := check(span[0])).finish(reader, target)
        if reader.urgent:
            self._context.stats.wait.observe(self._clock.now() - since)
        self.small_files.note(target, (handle := shared.result(target)).record.size)
        return handle

    async def _revalidate(self, handle: ObjectHandle, reader: Reader, reads_at: int | None) -> ObjectHandle:
        self._siblings.require(handle.target.key)
        state, elapsed = handle.state, self._clock.elapsed
        state.confirm(elapsed() - self._origins.confirmed_ago(handle.target, handle.version))
        if reads_at is not None and await self._fetch_would_confirm(handle, reads_at):
            return handle
        if state.phase(elapsed()) is Phase.DUE and (period := self._context.timing.revalidate) >= _WORTH_A_SWEEP:
            await self.before_check(handle.target, reader, self._clock.wall() - period / 2)
        if state.phase(elapsed()) not in (Phase.FRESH, Phase.GONE):
            if checked := await self._verdict_if_quick(handle, reader, None):
                return checked
            state.postpone(elapsed())
        return await self._open(handle.target, reader, 0, PAGE, False, "") if state.gone else handle

    async def _fetch_would_confirm(self, handle: ObjectHandle, offset: int) -> bool:
        if not handle.fetches_confirm or offset >= handle.record.size:
            return False
        is_missing = await self._cache.lacks(handle.record, offset)
        return is_missing and not (self.fetches.at(handle, offset) or handle.state.gone)

    async def check_if_older(self, target: Target, reader: Reader, max_age: float) -> bool:
        """Have the origin confirm or replace an older record, if there is one. False if it does not answer."""
        if (handle := await self.stored(target)) is None:
            return True
        due = self._clock.wall() - max_age
        if handle.record.checked >= due or self._origins.confirmed_ago(target, handle.version) <= max_age:
            return True
        if handle.state.fixed:
            return handle.state.holds is not Hold.OFFLINE
        await self.before_check(target, reader, due)
        return handle.record.checked >= due or await self._verdict_if_quick(handle, reader, max_age) is not None

    async def _verdict_if_quick(
        self, handle: ObjectHandle, reader: Reader, max_age: float | None
    ) -> ObjectHandle | None:
        """None if there is no verdict soon. The check then goes on in the background. A `max_age` makes it thorough."""
        health, since, thorough = self._origins.health(handle.target), self._clock.now(), max_age is not None
        if health.slow and since - health.slow_at < (math.inf if max_age is None else max_age):
            if since - health.slow_at >= BRIEF_WAIT and not thorough:
                health.slow_at = since
                self._check_of(handle, reader, Demand(urgent=False))
            return None
        # A page would be much of a small object. A parent gives only whole pages.
        is_small = _ONE_BYTE[1] < handle.record.size < SMALL_OBJECT and self._origins.registry.parent is None
        span = _ONE_BYTE if is_small and health.serves_ranges and handle.version.validator else _FIRST_PAGE
        check = self._check_of(handle, reader, Demand(reader.urgent, suspects_change=thorough), span)
        waits = check.worth_waiting(thorough) > 0

        def worth_waiting() -> float:
            if check.keeps_a_child_waiting(reader, since):
                raise check.give_up(handle, reader)
            return 0.0 if health.slow and not thorough else check.worth_waiting(thorough)

        try:
            if await check.finish(reader, handle, worth_waiting):
                return check.result(handle)
        except Error as error:
            is_verdict = check.ended and error.reason != ARCHIVED  # The cached bytes of an archived object are good.
            if check.keeps_a_child_waiting(reader, since) or (is_verdict and (thorough or handle.state.gone)):
                raise error from None
        if waits and not (check.answers or check.ended) and check.worth_waiting(thorough) <= 0:
            health.slow_at = self._clock.now()
        return None

    async def await_verdict(self, handle: ObjectHandle, reader: Reader) -> ObjectHandle:
        """The version that the origin says is current. The reader waits for that, up to its deadline."""
        if not handle.state.can_be_replaced():
            return handle
        return await self._check_of(handle, reader, Demand(reader.urgent, suspects_change=True)).outcome(reader, handle)

    async def _find_named(self, handle: ObjectHandle, reader: Reader, name: str) -> ObjectHandle:
        """The daemon has another version than the reader, or knows the reader's version by another name."""
        if name not in self._left_at and not handle.target.immutable:
            await learn_names(self._context, handle, name, reader)
            handle.save(self._cache)
        if not (handle.is_called(name) or handle.state.fixed or name in self._left_at):
            demand = Demand(reader.urgent, reader.pays, reader.via, handle.version.private, suspects_change=True)
            fingerprint, conclude = name.removeprefix(handle.target.key), partial(self._conclude, None, name)
            expected = Expected(ObjectState(self._context.timing), lambda found: fingerprint in found.fingerprints)
            await self._check(handle.target, demand, name, expected, _FIRST_PAGE, conclude).outcome(reader, handle)
            return await self.await_verdict(handle, reader)
        return handle

    async def _review_fetch(self, handle: ObjectHandle, target: Target, progress: Progress, error: Error) -> None:
        """A fetch was refused, or met another version. Raises `Again` once a check has confirmed the version."""
        if not isinstance(error, ObjectChanged | NotFound | Denied) or error.reason == ARCHIVED:
            raise error
        if handle.state.gone and isinstance(error, ObjectChanged):
            raise error
        if handle.state.gone:  # A refusal may be a passing one, and says nothing about the current version.
            raise ObjectChanged(f"{target}: it changed or was removed at the origin while it was being read.")
        check = self._check_of(handle, Reader(0, own=target), progress.demand._replace(suspects_change=True))
        current = await check.outcome_for(progress)
        if error.store_code.startswith(OTHER_BYTES) and current is handle:
            verdict = handle.state.contradict(self._clock.now())
            if verdict is Verdict.SUCCEED:
                own = {"": handle.version.validators.get("", Validator())}
                other = Version(handle.version.size, own, handle.version.sample, handle.version.private)
                other.distinction = error.store_code.removeprefix(OTHER_BYTES)
                await self._adopt(target, ProbeResult(other, 0, b""), progress.demand)
            if verdict is not Verdict.ASK_AGAIN:
                raise error
        if not handle.version.admits(current.version):
            self._retire(handle)
        if handle.state.gone:
            raise ObjectChanged(f"{target}: it was {handle.version}, and is now {current.version}.").because("changed")
        progress.widen(Demand(urgent=False, privileged=handle.version.private))
        raise Again(fault_of(error, target), target=handle.target if handle.target.replicas[0].revision else None)

    # Starting checks

    def _check_of(self, handle: ObjectHandle, reader: Reader, demand: Demand, span: Span = _FIRST_PAGE) -> Check:
        target = handle.target_for(reader)
        demand = demand.joined_by(Demand(False, reader.pays, reader.via))
        demand = demand._replace(privileged=handle.version.private, refetches=False)
        expected, conclude = Expected(handle.state, handle.is_same, handle.version), partial(self._conclude, handle, "")
        return self._check(target, demand, handle.record.version_id, expected, span, conclude)

    def _check(
        self, target: Target, demand: Demand, subject: object, expected: Expected | None, span: Span, conclude: Conclude
    ) -> Check:
        def start() -> Check:
            check = Check(self._context, target, demand, expected, self._checks.running.values())
            return check.launch("probe", check.run(span, conclude))

        check = self._checks.join((target.key, target.replicas[0], demand.privileged, demand.pays, subject), start)
        check.progress.widen(demand)
        check.wanted_at = self._clock.now()
        return check
