"""A scenario's readers and jobs. Each holds what it gets against the model."""

import asyncio
import contextlib
from collections import Counter

import rangefetch
from rangefetch import urls
from rangefetch.engine.checks import FLAPPING
from rangefetch.origin.backend import receive_all
from rangefetch.origin.faults import Fault
from rangefetch.origin.http.network import Outgoing
from rangefetch.protocol import codes, header
from rangefetch.protocol.pieces import WHOLE
from rangefetch.ranges import PAGE, parse_content_range
from tests.simulation.model import RECOVERY, require

_LENGTHS = (1, 100, PAGE, PAGE, PAGE, 3 * PAGE + 1, 100_000, 300_000, 1_500_000)
_LONGEST_CACHED_READ = 3.0  # Two seconds, and the start of a pause, which the clock cannot leave out.
_LONGEST_READ = 1500.0


class _BodyCut(rangefetch.Error):
    """The daemon broke a reply off, for a cause that it could no longer send."""


class HttpReader:
    """Like a `Client`, it waits out restarts. One that `keeps` versions names in each request the one that it saw."""

    def __init__(self, scenario, host, keeps):
        self._scenario, self._host, self._keeps = scenario, host, keeps
        self._client, self._now = host.server.client(), scenario.now
        self._etags = {}

    async def _request(self, history, offset, length):
        headers = {"Range": f"bytes={offset}-{offset + length - 1}"}
        if etag := self._etags.get(history):
            headers["If-Match"] = etag
        response = await self._client.get(Outgoing(self._host.server.base + urls.to_route(history.url), headers))
        with contextlib.closing(response):
            if header.ERROR in response.headers and response.status != 416:
                message = codes.decode_text(response.headers[header.MESSAGE])
                raise codes.rebuild(response.headers[header.ERROR], message)
            claimed = parse_content_range(response.headers["Content-Range"])
            if response.status == 416:
                require(offset >= claimed.total in map(len, history.versions), f"{history.url}: a wrong 416")
                return None
            require(claimed.span == (offset, min(offset + length, claimed.total)), f"{history.url}: another range")
            require(etag in (None, response.headers["ETag"]), f"{history.url}: another version than If-Match names")
            try:
                data = await receive_all(response, length)
            except Fault:
                raise _BodyCut("the body was cut") from None
        history.saw(response.headers["ETag"], claimed.total, offset, data, self._now())
        if self._keeps:
            self._etags[history] = response.headers["ETag"]
        return response.headers["ETag"]

    async def read(self, history, offset, length, is_held=False):
        """The reply's ETag, or None if there were no bytes. A lock or a pin may hold the object's first version."""
        scenario, host = self._scenario, self._host
        while True:
            began, life = self._now(), host.life
            known = history in self._etags or (history in host.known and not history.was_removed())
            try:
                async with asyncio.timeout(_LONGEST_READ + scenario.MOST_PAUSED):
                    etag = await self._request(history, offset, length)
            except TimeoutError:
                require(False, f"{history.url}: a read that began at {began:.1f} never ends")
            except Fault:
                await asyncio.sleep(0.1)
            except rangefetch.Error as error:
                if host.life == life:
                    self._judge(history, error, began, known, is_held)
                    return None
            else:
                if host.life == life:
                    host.known.add(history)
                scenario.counts["reads"] += 1
                return etag

    def _judge(self, history, error, began, known, is_held):
        scenario, now, etag = self._scenario, self._now(), self._etags.get(history)
        outages = scenario.outages
        misled = outages.misled(0, now)
        excuses = {
            rangefetch.ObjectChanged: history.is_outdated(etag)
            or history.was_removed()
            or misled
            or history.was_mislabelled(etag, outages),
            rangefetch.NotFound: history.was_removed(began - 60) or outages.misled(began - 60, now),
            rangefetch.Unavailable: now - began >= scenario.deadline * 0.99
            and (outages.longest_run(began, now) >= scenario.deadline * 0.99 or history.has_vanished(began)),
        }
        wants_old_version = (etag or is_held) and history.is_outdated(etag)
        if wants_old_version and outages.between(began, now):  # Without the outage, the read would have failed too.
            excuses[rangefetch.Unavailable] |= now - began >= scenario.deadline * 0.99
        if FLAPPING in str(error):
            excuses[rangefetch.Unavailable] |= outages.changed_etags(now) >= 2
        excuses[rangefetch.Denied] = excuses[rangefetch.Unavailable]
        excuses[_BodyCut] = any(excuses.values())
        # Once the daemon has believed that an object is gone, it treats it as new.
        known &= not history.was_removed_for(min(scenario.deadline, 60), began)
        refused = (not known or misled) and any(episode.refuses for episode in outages.between(began, now))
        kind = type(error).__name__
        require(excuses.get(type(error)) or refused, f"a read failed, from {began:.1f} to {now:.1f}: {kind}: {error}")
        scenario.counts[f"rightly {kind}"] += 1
        if isinstance(error, rangefetch.ObjectChanged | rangefetch.NotFound):
            self._etags.pop(history, None)
            self._host.known.discard(history)

    async def read_at_random(self, chance):
        scenario = self._scenario
        while scenario.running:
            history, length = chance.choice(scenario.objects), chance.choice(_LENGTHS)
            offset = chance.randrange(len(history.current) + 1)
            offset -= chance.choice([0, offset % PAGE, offset % PAGE, offset])
            for _ in range(chance.choice([1, 1, 1, 6])):
                await self.read(history, offset, length)
                offset += length
            await asyncio.sleep(chance.expovariate(0.5))

    async def read_cached(self, chance, histories):
        """Reads objects that are in the cache whole. Only an origin that answers about them may hold it up."""
        scenario, waits = self._scenario, Counter()
        while scenario.running:
            began, life, history = self._now(), self._host.life, chance.choice(histories)
            await self.read(history, chance.randrange(len(history.current)), PAGE)
            took, episodes = self._now() - began, scenario.outages.between(began, self._now())
            if self._host.life == life and self._host.ready_at < began and not scenario.outages.misled(0, self._now()):
                relabelled = any(episode.name.endswith("another ETag") for episode in episodes)
                require(took < _LONGEST_CACHED_READ + 3 * relabelled, f"a cached read at {began:.1f} took {took:.1f}s")
                for episode in episodes if took > 0.5 and len(episodes) == 1 else ():
                    name = id(episode), life, scenario.parent_life  # Each new daemon has to find out for itself.
                    waits[name] += episode in scenario.deaths and episode.start < began < episode.end
                    require(waits[name] <= 2, f"cached reads keep waiting for a dead origin: {episode}")
            await asyncio.sleep(chance.expovariate(2))

    def close(self):
        self._client.close()


async def run_jobs(scenario, host, chance):
    while scenario.running:
        await asyncio.sleep(chance.expovariate(1 / 30))
        await host.up.wait()
        wanted = chance.sample([history for history in scenario.objects if len(history.current) < 5_000_000], 2)
        began, known = scenario.now(), host.known.issuperset(wanted)
        life, kind = host.life, chance.choice(["job", "job", "plan"])
        if kind == "plan":
            reads = [(one.url, chance.randrange(len(one.current) + 1), PAGE) for one in wanted for _ in range(20)]
            plan = await host.node.submit(reads, "plan")
            await asyncio.sleep(chance.uniform(0, 20))
            plan.cancel()
            continue
        job = await host.node.submit(
            [(history.url, 0, WHOLE) for history in wanted], rate=chance.choice([None, 200_000])
        )
        while job is not None and job.live:
            require(scenario.now() - began < _LONGEST_READ, f"a job that began at {began:.1f} never ends")
            await asyncio.sleep(0.5)
            await host.up.wait()
            job = host.node.core.jobs._jobs.get(job.id)  # A disk's fault or a restart can keep it from being saved.
        if job is not None:
            scenario.counts[f"jobs {job.state}"] += 1
            _judge_job(scenario, host, job, wanted, began, known and host.life == life)


def _judge_job(scenario, host, job, wanted, began, known):
    now, outages = scenario.now(), scenario.outages
    disk = host.disk_faults.between(began, now)
    excused = (
        any(history.has_vanished(0) or history.changed_at > began - 60 for history in wanted)
        or outages.longest_run(began, now) >= scenario.deadline * 0.99
        or outages.misled(0, now)
        or (not known and any(episode.refuses for episode in outages.between(began, now)))
        or host.disk_faults.longest_run(began, now) >= min(scenario.deadline, 30)
        or (job.state == "refused" and (host.small or any(episode.start < began + RECOVERY for episode in disk)))
    )
    failures = [job.reason, *job.progress.failures.values()]
    require(job.state == "done" or excused, f"a job from {began:.1f} to {now:.1f} is {job.state}: {failures}")
