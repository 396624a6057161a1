"""Showing the progress of a job or a plan, and how it ended."""

import json
from collections.abc import Iterator

import click

from rangefetch.cli.phrases import counted
from rangefetch.cli.progress import Progress
from rangefetch.protocol.messages import JobInfo
from rangefetch.ranges import PAGE
from rangefetch.units import format_size


def with_progress(jobs: Iterator[JobInfo]) -> JobInfo:
    """Shows each update, and returns the last."""
    job = next(jobs)
    if job["kind"] == "plan":
        with Progress("Fetched ahead", interval=60) as progress:
            for job in jobs:
                progress.update(job["fetched_bytes"])
        return job
    if job["phase"] in ("receiving", "sizing"):
        with Progress("Sizing", files=job["files"]) as progress:
            for job in jobs:
                if job["phase"] not in ("receiving", "sizing"):
                    break
                progress.update(files=job["sized_files"])
    with Progress("Prefetching", job["total_bytes"]) as progress:
        earlier = job["fetched_bytes"]
        for job in jobs:
            if job["phase"] == "verifying":
                break
            if job["phase"] == "fetching":
                earlier = min(earlier, job["fetched_bytes"])  # A restart begins the count again.
                skipped = max(job["done_bytes"] - job["fetched_bytes"] + earlier, 0)
                progress.update(job["done_bytes"], job["total_bytes"], skipped=skipped)
    with Progress("Verifying") as progress:
        for job in jobs:
            progress.update(job["verified_bytes"], job["bytes_to_verify"])
    return job


def as_json_lines(jobs: Iterator[JobInfo]) -> JobInfo:
    for job in jobs:
        click.echo(json.dumps(job))
    return job


def outcome(job: JobInfo) -> str:
    """One line about a job that has ended, or been left to the daemon."""
    if job["state"] == "running":
        return f"Job {job['id']} runs in the daemon. Follow it with: rangefetch jobs --follow {job['id']}"
    if job["kind"] == "plan":
        return f"Plan {job['id']}: {job['state']}, after fetching {format_size(job['fetched_bytes'])} ahead."
    if job["state"] == "cancelled":
        return f"Job {job['id']} was cancelled. What it fetched stays cached."
    if job["state"] == "refused":
        return f"Refused: {job['reason']}"
    total, cached = job["total_bytes"], job["cached_bytes"]
    files = counted(job["files"], "file")
    if job["dry_run"]:
        parts = [
            f"Would prefetch {files} ({format_size(total)}): {format_size(cached)} already cached, "
            f"{format_size(total - cached)} to fetch",
            f"it needs {format_size(job['needed_bytes'])} of the {format_size(job['available_bytes'])} available",
        ]
    else:
        sound = max(job["files"] - job["failures"], 0)
        files = f"{sound:,} of {files}" if job["failures"] else files
        parts = [f"Prefetched {files} ({format_size(job['done_bytes'])})"]
        if cached > job["files"] * PAGE or cached == total > 0:  # Recognising a file's format caches a page of it.
            parts.append(f"{format_size(cached)} was already cached")
        if job["pinned"]:
            parts.append(f"pinned as '{job['pin']}'")
    if job["uncompared"]:
        parts.append(f"{job['uncompared']:,} not compared with a checksum, because the store gave none")
    if job["failures"]:
        parts.append(f"{job['failures']:,} failed")
    return "; ".join(parts) + "." + (f" But {job['reason']}" if job["reason"] else "")


def report(job: JobInfo) -> None:
    for failure in job.get("errors", ()):
        click.echo(f"failed: {failure}", err=True)
    click.echo(outcome(job), err=job["state"] in ("refused", "cancelled"))
