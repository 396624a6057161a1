"""`rangefetch prefetch`."""

import dataclasses
import json
import os
import re
from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

import click

from rangefetch.cli.corpus import (
    CORPUS_HELP,
    corpus_arguments,
    not_remote,
    read_showing_progress,
    scan_options,
    unlike_the_lock,
)
from rangefetch.cli.options import socket_option
from rangefetch.cli.phrases import counted
from rangefetch.cli.progress import Activity, Progress
from rangefetch.cli.ray import prefetch_everywhere
from rangefetch.cli.steps import planned_reads, step_options
from rangefetch.cli.watch import as_json_lines, report, with_progress
from rangefetch.client.control import hello
from rangefetch.client.jobs import Watch, run_job, run_plan
from rangefetch.client.plans import Read
from rangefetch.cluster.share import Share, is_auto, own_part, parse_share
from rangefetch.corpus import Corpus, Store
from rangefetch.corpus.locations import is_remote, show
from rangefetch.errors import Invalid, Unavailable
from rangefetch.formats.olmo.plan import Steps
from rangefetch.formats.table import FORMATS
from rangefetch.protocol.messages import JobInfo, JobRequest
from rangefetch.protocol.pieces import WHOLE
from rangefetch.protocol.sockets import socket_path
from rangefetch.supervisor.temporary import with_cache
from rangefetch.units import parse_duration, parse_size

if TYPE_CHECKING:
    from rangefetch.check import Report

JSON_FORMAT = 1
_WAITING = "Waiting for another prefetch. With `rangefetch serve` running, both would run at once."


def _positive(parse: Callable[[str], float]) -> Callable[[click.Context, click.Parameter, str | None], Any]:
    def callback(context: click.Context, option: click.Parameter, text: str | None) -> float | None:
        try:
            value = None if text is None else parse(text)
        except Invalid as error:
            raise click.BadParameter(str(error)) from None
        if value is not None and not 0 < value < 1e12:
            raise click.BadParameter("it must be more than 0." if value <= 0 else "it is too large.")
        return value

    return callback


class _Scan(NamedTuple):
    """What --check was given."""

    dtype: str | None
    vocab_size: int | None
    max_length: int | None


class _NotingStore(Store):
    """Notes the files whose sizes are asked. A trainer asks them too, even where it then reads nothing."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments, current=True)
        self.sized: set[str] = set()

    def size(self, location: str) -> int:
        size = super().size(location)
        self.sized.add(location)
        return size


@click.command(epilog=CORPUS_HELP)
@corpus_arguments
@click.option("--pin", metavar="NAME", help="Keep these versions of the files cached until `cache unpin NAME`.")
@click.option(
    "--pin-for",
    metavar="TIME",
    callback=_positive(parse_duration),
    help="End the pin after this long, such as 7d.",
)
@click.option(
    "--limit-rate",
    metavar="SIZE",
    callback=_positive(lambda text: parse_size(text.strip().lower().removesuffix("/s"), least_bare=1024)),
    help="Fetch at most this much a second, such as 100MiB.",
)
@click.option(
    "--dry-run", is_flag=True, help="Only say how large the corpus is, how much is cached and whether it fits."
)
@click.option("--detach", is_flag=True, help="Exit at once, while the daemon fetches. See `rangefetch jobs`.")
@click.option("--check", is_flag=True, help="Afterwards, check the corpus as `rangefetch check` does.")
@scan_options
@click.option("--json", "as_json", is_flag=True, help="Print the result as JSON.")
@step_options
@click.option(
    "--share",
    metavar="NODE/NODES|auto",
    help="Fetch only this node's part, such as 0/4. With auto, torchrun, Slurm or Ray tells the part.",
)
@click.option(
    "--ray", metavar="ADDRESS", help="Run on every node of the Ray cluster at this address, which may be 'auto'."
)
@click.option("--json-lines", is_flag=True, hidden=True, help="With --json: a line for each update, then the result.")
@socket_option
def prefetch(
    *,
    corpus: tuple[str, ...],
    pin: str | None,
    pin_for: float | None,
    limit_rate: int | None,
    dry_run: bool,
    detach: bool,
    check: bool,
    vocab_size: int | None,
    max_length: int | None,
    as_json: bool,
    steps: Steps | None,
    share: str | None,
    ray: str | None,
    json_lines: bool,
    socket: str | None,
    **mix: str | None,
) -> None:
    """Fetch a corpus into the cache before a run, or just ahead of it.

    The exit status is 0 only when every byte is cached. Cached bytes are skipped, so the command is safe to repeat.
    """
    if ray is not None:
        if share is not None and not is_auto(share):
            raise Invalid("with --ray, each node has a share of its own. Give --share auto, or no --share.")
        return prefetch_everywhere(ray, shared=share is not None, as_json=as_json)
    own = None if share is None else parse_share(share, os.environ)
    scan = _Scan(None, vocab_size, max_length) if check else None
    if scan and steps is not None and steps == Steps(dtype=steps.dtype):  # By itself, --dtype is the check's.
        scan, steps = scan._replace(dtype=steps.dtype), None
    follow = steps is not None and steps.follow
    _refuse_conflicts(
        {"--pin": pin is not None, "--pin-for": pin_for, "--limit-rate": limit_rate, "--dry-run": dry_run}
        | {"--detach": detach, "--check": check, "--follow": follow, "--steps": steps}
        | {"--vocab-size": vocab_size, "--max-length": max_length}
    )
    # The name is stored, and one argument can hold several URLs, each with secrets.
    name = show(re.sub(r"\?.*", "?...", re.sub("//[^/]*@", "//", corpus[0]), flags=re.DOTALL))
    name += f" and {len(corpus) - 1:,} more" if corpus[1:] else ""
    request = JobRequest(kind="job", name=name, pin=pin, pin_seconds=pin_for, rate=limit_rate, dry_run=dry_run)
    watch, checked = None if detach else as_json_lines if json_lines else with_progress, None
    if (detach or follow) and not hello(socket):
        raise Unavailable(
            f"{'--detach' if detach else '--follow'} needs a running daemon, and there is none on "
            f"{socket_path(socket)}. Start one with `rangefetch serve`."
        )
    with _NotingStore(lambda: with_cache(socket, lambda: click.echo(_WAITING, err=True))) as store:
        reads = planned_reads(steps, corpus, store, share=own, **mix)
        if reads is None:
            job, checked = _whole_files(corpus, store, request, own, mix, watch=watch, scan=scan)
        elif not any(map(is_remote, store.sized)):
            raise Invalid("the run's files are all local, so there is nothing to prefetch")
        elif follow:
            job = run_plan(store.client.control, name, reads, watch)
        else:
            job = run_job(store.client.control, request, _exact(reads, store.sized), {}, watch)
    del job["failed_files"]
    ok = job["state"] in ("done", "running") and not (job["kind"] == "job" and job["failures"])
    if as_json:
        extra = {"check": checked.as_json()} if checked else {}
        click.echo(json.dumps({"format": JSON_FORMAT, "ok": ok, **job, **extra}, indent=None if json_lines else 2))
    else:
        report(job)
        if checked:
            from rangefetch.cli.check import summary

            click.echo("\n".join(summary(checked)))
    if not ok:
        raise SystemExit(1)


def _refuse_conflicts(given: dict[str, object]) -> None:
    for one, other in ("--pin-for", "--pin"), ("--vocab-size", "--check"), ("--max-length", "--check"):
        if given[one] and not given[other]:
            raise click.UsageError(f"{one} needs {other}.")
    for one, others, why in (
        ("--dry-run", ("--detach", "--check"), "a dry run fetches nothing"),
        ("--detach", ("--check",), "the check runs in this command. Run rangefetch check afterwards"),
        (
            "--follow",
            ("--pin", "--limit-rate", "--dry-run"),
            "a plan caches only the next reads, as fast as the reader goes",
        ),
        ("--steps", ("--check",), "a check reads whole files"),
    ):
        for other in others:
            if given[one] and given[other]:
                raise click.UsageError(f"{one} and {other} do not go together: {why}.")


def _exact(reads: Iterable[Read], sized: set[str]) -> Callable[[], Iterator[Read]]:
    from rangefetch.corpus.spans import Spans  # It loads NumPy.

    with Activity("Preparing", lambda: "working out the run's reads"):
        spans = Spans(reads)

    def all_of_them() -> Iterator[Read]:
        yield from spans
        yield from ((url, 0, 0) for url in sorted(sized) if is_remote(url) and url not in spans)

    return all_of_them


def _whole_files(
    corpus: tuple[str, ...],
    store: Store,
    request: JobRequest,
    share: Share | None,
    mix: dict[str, str | None],
    *,
    watch: Watch | None,
    scan: _Scan | None,
) -> "tuple[JobInfo, Report | None]":
    errors: list[str] = []
    found = read_showing_progress(corpus, store, lambda _, error: errors.append(str(error)), **mix)
    if not found.urls and not errors:
        raise not_remote((*found.shards, *found.indexes)[0], found)
    if local := sum(not shard.remote for shard in found.shards):
        click.echo(f"Leaving out {counted(local, 'local file')}.", err=True)
    found = own_part(found, share)
    changed = unlike_the_lock(found, store)
    for shard in found.shards:
        if shard.agreed_sizes is None:
            changed.setdefault(shard.location, Unavailable(f"{shard.shown}: its indexes give different sizes."))
    if changed:
        errors += map(str, changed.values())
        shards, indexes = (
            tuple(one for one in files if one.location not in changed) for files in (found.shards, found.indexes)
        )
        found = dataclasses.replace(found, shards=shards, indexes=indexes)
    files = (*found.shards, *found.indexes)
    expected = {one.location: (one.agreed_sizes or (), one.all_digests) for one in files if one.described}
    job = run_job(store.client.control, request, lambda: ((url, 0, WHOLE) for url in found.urls), expected, watch)
    job["files"] += len(errors)
    checked = _check(found, store, job, scan) if scan and job["state"] in ("done", "failed") else None
    if errors:
        job["errors"] = [*job.get("errors", ()), *errors]
        job["failures"] += len(errors)
        job["state"] = "failed" if job["state"] == "done" else job["state"]
    return job, checked


def _check(found: Corpus, store: Store, job: JobInfo, scan: _Scan) -> "Report | None":
    """Of the shards that have arrived."""
    failed = set(job["failed_files"])
    listed = {url for number, url in enumerate(found.urls) if number not in failed}
    if not (shards := tuple(one for one in found.shards if one.location in listed)):
        return None

    import numpy as np  # It is slow to load.

    from rangefetch.check import Options, check_corpus

    options = Options(np.dtype(scan.dtype) if scan.dtype else None, scan.vocab_size, scan.max_length)
    with Progress("Checking", files=len(shards)) as progress:
        checked = check_corpus(
            dataclasses.replace(found, shards=shards), store, FORMATS, options, progress, pin=job["pin"]
        )
    job["state"] = job["state"] if checked.ok else "failed"
    return checked
