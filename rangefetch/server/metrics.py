"""The counters in `stats`, as Prometheus text. Labels come from small sets; none is an object's URL."""

from collections import Counter
from collections.abc import Iterator, Mapping
from itertools import accumulate, islice
from typing import get_args

from prometheus_client import ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from rangefetch import release
from rangefetch.cache.cache import Cache, CacheState
from rangefetch.prefetch.jobs import Jobs
from rangefetch.protocol import codes
from rangefetch.server.callers import RULES
from rangefetch.server.figures import Figures, FigureSource
from rangefetch.stats import Histogram, Stats
from rangefetch.tasks import TaskName

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_MOST_RUNS = 32  # The oldest have series of their own, which end with them.

# These series exist from the start, because increase() cannot see the step from no series to 1.
_READ_ERRORS = dict.fromkeys(codes.CLASSES, 0)
_REFUSALS = dict.fromkeys(RULES, 0)
_TASKS = dict.fromkeys(get_args(TaskName), 0)
_JOB_STATES = dict.fromkeys(("running", "done", "failed", "cancelled"), 0)


def _family(name: str, help: str, value: float | Mapping[str, float], label: str = "") -> Metric:
    kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
    if not isinstance(value, Mapping):
        return kind(f"rangefetch_{name}", help, value)
    family = kind(f"rangefetch_{name}", help, labels=[label])
    for key, number in value.items():
        family.add_metric([key], number)
    return family


def _histogram(name: str, help: str, histograms: Mapping[str, Histogram], label: str = "") -> Metric:
    family = HistogramMetricFamily(f"rangefetch_{name}", help, labels=[label] if label else [])
    for key, histogram in histograms.items():
        bounds = [*map(str, histogram.bounds), "+Inf"]
        family.add_metric([key], list(zip(bounds, accumulate(histogram.counts), strict=True)), histogram.sum)
    return family


class Metrics(Collector):
    def __init__(self, source: FigureSource, cache: Cache, jobs: Jobs) -> None:
        self._source, self._cache, self._jobs = source, cache, jobs
        self._figures = Figures()
        self._process = ProcessCollector(registry=None)

    async def render(self) -> bytes:
        self._figures = await self._source.of_all()
        return generate_latest(self)

    @property
    def _stats(self) -> Stats:
        return self._figures.stats

    def _of_processes(self) -> Iterator[Metric]:
        """Prometheus's usual metrics, summed over the processes."""
        sums = {**self._figures.process, "process_cpu_seconds_total": self._figures.cpu_seconds}
        for family in self._process.collect():
            family.samples = [one._replace(value=sums.get(one.name, one.value)) for one in family.samples]
            yield family

    def collect(self) -> Iterator[Metric]:
        yield _family("build_info", "Always 1.", {release.VERSION: 1}, "version")
        crashes = _TASKS | self._stats.task_failures
        yield _family("task_failures_total", "Background tasks that crashed.", crashes, "task")
        yield _family("workers", "Processes that are serving and fetching.", self._source.ready_shards())
        yield _family("workers_lost_total", "Workers that died or stopped answering.", self._stats.workers_lost)
        yield from self._of_readers()
        yield from self._of_origins()
        yield from self._of_cache()
        yield from self._of_jobs()
        yield from self._of_runs()
        yield from self._of_processes()

    def _of_readers(self) -> Iterator[Metric]:
        stats, figures, load = self._stats, self._figures, self._figures.load
        failed = _READ_ERRORS | stats.failed_reads
        yield _family(
            "served_bytes_total",
            "Bytes given to readers: misses (origin), hits (cache), and hits that a Client read itself (direct).",
            {str(name): count for name, count in stats.served.items()},
            "source",
        )
        yield _family("read_failures_total", "Reads that ended in an error.", failed, "error")
        yield _family("readers_waiting", "Readers that are waiting for an origin.", figures.readers_waiting)
        waited, oldest = figures.waited, figures.oldest_waits
        yield _family(
            "longest_wait_seconds", "How long the longest-waiting reader has waited.", max(oldest.values(), default=0)
        )
        yield _family("origin_wait_seconds_total", "Seconds that readers have waited, up to now.", waited, "origin")
        yield _family("origin_longest_wait_seconds", "The age of the oldest wait under way.", oldest, "origin")
        yield _family("refusals_total", "Requests that the daemon's rules refused.", _REFUSALS | stats.refusals, "rule")
        yield _histogram("wait_seconds", "Readers' finished waits for an origin.", {"": stats.wait})
        yield _histogram("hit_latency_seconds", "The daemon's time to serve a hit.", {"": stats.hit_latency})
        yield _family("connections", "Open connections from readers.", load["connections"])
        yield _family("in_flight_bytes", "Memory held by fetches and replies.", load["bytes_in_flight"])

    def _of_origins(self) -> Iterator[Metric]:
        stats, down = self._stats, self._figures.down
        failures = CounterMetricFamily(
            "rangefetch_origin_failures_total", "Failed requests to origins.", labels=["origin", "reason"]
        )
        for label, counts in stats.origins.items():
            for reason, count in counts.failures.items():
                failures.add_metric([label, reason], count)
        yield failures
        for name, field, help in (
            ("origin_requests_total", "requests", "Requests to origins, with retries and hedges."),
            ("origin_retries_total", "retries", "Requests that followed a failed one."),
            ("origin_hedges_total", "hedges", "Second requests beside a silent or crawling one."),
            ("origin_received_bytes_total", "received", "Bytes of objects received from origins."),
        ):
            values = {label: getattr(counts, field) for label, counts in stats.origins.items()}
            yield _family(name, help, values, "origin")
        up = {label: label not in down for label in stats.origins}
        yield _family(
            "origin_up", "0 while an origin's latest requests have all failed or go unanswered.", up, "origin"
        )
        latencies = {label: counts.latency for label, counts in stats.origins.items()}
        yield _histogram("origin_latency_seconds", "The time until a good reply's headers arrive.", latencies, "origin")
        yield _family("objects_changed_total", "Objects found to have changed at the origin.", stats.changed)

    def _of_cache(self) -> Iterator[Metric]:
        stats, usage = self._stats, self._cache.usage()
        states: dict[str, float] = {state: state == self._cache.state for state in get_args(CacheState)}
        yield _family("cache_state", "1 for the state that the cache is in.", states, "state")
        for name, value, help in (
            ("cache_size_bytes", usage.size, "Disk space that cached objects take."),
            ("cache_pinned_bytes", usage.held, "The space that pins and running jobs hold."),
            ("cache_capacity_bytes", self._cache.capacity, "What --max-size and --min-free now allow."),
            ("cache_max_bytes", usage.max_size, "The --max-size setting."),
            ("cache_files", usage.files, "Segment files in the cache."),
            ("disk_free_bytes", usage.free, "Free space on the cache's disks, or under their quota."),
            ("disk_min_free_bytes", usage.floor, "The space that the cache leaves free."),
            ("cache_evicted_bytes_total", stats.evicted, "Bytes evicted to make room."),
            ("cache_not_admitted_bytes_total", stats.not_admitted, "Bytes that a full cache did not write."),
            ("cache_scrubbed_bytes_total", stats.scrubbed, "Bytes verified in the background."),
            ("cache_corruptions_total", stats.corruptions, "Times that damage was found and dropped."),
            ("cache_errors_total", stats.disk_errors, "Errors and timeouts of the cache's disk."),
        ):
            yield _family(name, help, value)

    def _of_runs(self) -> Iterator[Metric]:
        yield _family("runs", "Runs that the daemon is serving.", len(self._stats.runs))
        named = dict(islice(self._stats.runs.items(), _MOST_RUNS))
        for count, help in (("wait_seconds", "A run's waiting for origins."), ("read_bytes", "What a run has read.")):
            yield _family(f"run_{count}_total", help, {name: counts[count] for name, counts in named.items()}, "run")

    def _of_jobs(self) -> Iterator[Metric]:
        jobs = self._jobs.summaries()
        running = [job for job in jobs if job["state"] == "running"]
        states = _JOB_STATES | Counter[str](job["state"] for job in jobs)
        yield _family("jobs", "Prefetch jobs on record.", states, "state")
        for name, values, help in (
            (
                "job_size_bytes",
                [job["total_bytes"] for job in running],
                "The total size of the running jobs, as far as it is known.",
            ),
            ("job_done_bytes", [job["done_bytes"] for job in running], "What the running jobs have cached."),
            ("job_failures", [job["failures"] for job in running], "Objects that the running jobs could not fetch."),
        ):
            yield _family(name, help, sum(values))
