"""`rangefetch run`: a command with a daemon beside it."""

import contextlib
import os
import shutil
import tempfile
from collections.abc import Iterator
from functools import partial
from typing import Any

import click

from rangefetch import urls
from rangefetch.cli.phrases import by_count, counted, hit_ratio
from rangefetch.cli.serve import serve_options
from rangefetch.config import Settings
from rangefetch.config_files import load_settings
from rangefetch.errors import Invalid, printable
from rangefetch.mount.for_run import mounted, parse_mounts
from rangefetch.supervisor.lease import DaemonLease
from rangefetch.supervisor.redirects import REDIRECTS
from rangefetch.supervisor.run import SupervisedRun
from rangefetch.supervisor.totals import RunTotals
from rangefetch.units import format_size


@click.command(context_settings={"allow_interspersed_args": False}, options_metavar="[OPTIONS] --")
@click.option(
    "--redirect",
    "redirects",
    multiple=True,
    type=click.Choice(list(REDIRECTS), case_sensitive=False),
    help="Point unmodified loaders at the daemon through their own variables. Repeatable.",
)
@click.option(
    "--olmo",
    "for_olmo",
    is_flag=True,
    help="The command trains OLMo: read its config's data through the daemon, and fetch that ahead.",
)
@click.option(
    "--mount",
    "mounts",
    multiple=True,
    metavar="CORPUS=DIR",
    help="Mount a corpus on an empty folder while the command runs. Repeatable.",
)
@serve_options
@click.argument("command", nargs=-1, required=True, type=click.UNPROCESSED, metavar="COMMAND...")
def run(
    command: tuple[str, ...], redirects: tuple[str, ...], for_olmo: bool, mounts: tuple[str, ...], **flags: Any
) -> None:
    """Run a command with a daemon beside it.

    It uses the running daemon, or starts one with these options and restarts it if it dies. Runs on one node
    share a daemon, which stays until the last has ended. The command gets RANGEFETCH_SOCKET and
    RANGEFETCH_URL, and its exit status becomes this one's.
    """
    settings, folders = load_settings(flags), parse_mounts(mounts)
    if (redirects or for_olmo) and settings.listen is None:
        raise Invalid(
            f"--{'olmo' if for_olmo else 'redirect'} needs the daemon's TCP listener, so it cannot go with --no-listen"
        )
    if shutil.which(command[0]) is None:
        found = "/" in command[0] and os.path.exists(command[0])
        _say(f"{printable(command[0])}: {'not executable' if found else 'command not found'}")
        raise SystemExit(126 if found else 127)
    own_settings, launch = any(value for name, value in flags.items() if name != "socket"), None
    if for_olmo:
        from rangefetch.cli import olmo  # It loads NumPy.
        from rangefetch.formats.olmo.launch import Launch

        launch = Launch(command)
        flags["allow"] = olmo.allowed(launch, settings) or flags["allow"]
    lease = DaemonLease(settings.socket)
    try:
        supervised = SupervisedRun(lease, settings, flags, command, _say)
        if lease.started:
            _advise(settings, redirects, supervised.url)
        elif own_settings:
            _say(f"a daemon is already running at {printable(settings.socket)}, and keeps its own settings")
        with contextlib.ExitStack() as cleanup:
            for folder, corpora in folders.items():
                cleanup.enter_context(mounted(folder, corpora, settings.socket))
                supervised.count_from_now()  # Looking for a corpus's index can give a 404, which is no failure.
            if launch is None:
                status = supervised.execute(command, redirects)
            elif supervised.url is None:
                raise Invalid("--olmo needs the daemon's TCP listener, and this daemon has none")
            else:
                folder = cleanup.enter_context(tempfile.TemporaryDirectory(prefix="rangefetch-olmo-"))
                words = olmo.command(launch, settings.socket, supervised.url, folder)
                status = supervised.execute(words, redirects, partial(olmo.fetch_ahead, launch, settings.socket, _say))
        for line in _summary(supervised.final_totals()):
            _say(line)
    finally:
        stopped = lease.end()
    if stopped and (jobs := sum(job["phase"] not in (None, "receiving") for job in supervised.totals.last["jobs"])):
        _say(f"the daemon stopped with {counted(jobs, 'job')} unfinished, which its next start resumes")
    raise SystemExit(status)


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # A closed stderr must not cost the command its daemon or its exit status.
        os.write(2, f"rangefetch: {line}\n".encode(errors="replace"))


def _advise(settings: Settings, redirects: tuple[str, ...], url: str | None) -> None:
    if url and settings.listen and settings.listen.port and not settings.listen.is_named_in(url):
        _say(f"{settings.listen} is taken, so the daemon is at {urls.origin_of(url)}, which is in RANGEFETCH_URL")
    if {"s3", "levanter"} & set(redirects) and not (settings.allow or settings.sources):
        _say("the S3 endpoint will refuse every read until you name a bucket: add --allow s3://BUCKET")
    if "gs" in redirects and not (settings.allow or settings.sources):
        _say("every read of gs:// will be refused until you name a bucket: add --allow gs://BUCKET")
    prefixes = [*settings.allow, *(source.sites[0].prefix for source in settings.sources)]
    if "hf" in redirects and prefixes and not any(prefix.startswith("hf://") for prefix in prefixes):
        _say("only what --allow and the sources name is served, so the hub needs --allow hf://datasets/ORG/REPO")
    for name in sorted({"r2", "weka"}.intersection(redirects) - {source.name for source in settings.sources}):
        _say(
            f'--redirect {name} needs a source called {name} in the --config file, with url = "s3://" and its endpoint'
        )


def _summary(totals: RunTotals) -> Iterator[str]:
    counts, requests, reads = totals.counts, totals.failed_requests, totals.failed_reads
    yield f"served {format_size(counts['served'])} ({hit_ratio(counts)}), fetched {format_size(counts['fetched'])}"
    events = [f"{counted(requests.total(), 'failed request')} ({by_count(requests)})"] if requests else []
    nouns = {"corruptions": "cache corruption", "restarts": "daemon restart"}
    if events := events + [counted(counts[name], noun) for name, noun in nouns.items() if counts[name]]:
        yield f"{'met' if reads else 'survived'} {', '.join(events)}"
    if counts["changed"]:
        yield f"{counted(counts['changed'], 'object')} changed at the origin"
    if reads:
        yield f"{counted(reads.total(), 'read')} ended in an error ({by_count(reads)})"
