"""`rangefetch jobs`."""

import json
import re
import time
from collections.abc import Iterator

import click

from rangefetch.cli.options import socket_option
from rangefetch.cli.phrases import ago, counted, table
from rangefetch.cli.watch import report, with_progress
from rangefetch.client.client import Client
from rangefetch.client.jobs import updates
from rangefetch.client.notices import in_words
from rangefetch.errors import NotFound, printable
from rangefetch.protocol.messages import JobInfo, JobList
from rangefetch.units import format_duration, format_size


@click.command()
@click.argument("id", required=False)
@click.option("--follow", is_flag=True, help="Show the job's progress, and exit with its status.")
@click.option("--cancel", is_flag=True, help="Stop the job. The bytes that it fetched stay cached.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON.")
@socket_option
def jobs(id: str | None, follow: bool, cancel: bool, as_json: bool, socket: str | None) -> None:
    """List prefetch jobs, plans and pins; or show, follow or cancel the job ID.

    Without an ID, --follow and --cancel mean the only job that is running.
    """
    if follow and cancel:
        raise click.UsageError("Give --follow or --cancel, not both.")
    with Client(socket) as client:
        if id is None:
            listing = client.control.jobs()
            if not (follow or cancel):
                return click.echo(json.dumps(listing, indent=2) if as_json else "\n".join(_lines(listing)))
            id = _only_one(listing["jobs"] + listing["plans"])
        if not re.fullmatch("[0-9a-f]{1,40}", id := id.strip().lower()):
            raise NotFound(f"there is no job '{printable(id, 40)}'. `rangefetch jobs` lists them.")
        if follow:
            job = with_progress(updates(client.control, id))
        else:
            job = client.control.cancel(id) if cancel else client.control.job(id)
    del job["failed_files"]
    if as_json:
        click.echo(json.dumps(job, indent=2))
    elif job["state"] == "running":
        click.echo("\n".join([*_jobs([job]), *(f"It is {in_words(wait)}" for wait in job.get("waits", ()))]))
    else:
        report(job)
    if follow and job["state"] != "done":
        raise SystemExit(1)


def _only_one(listed: list[JobInfo]) -> str:
    running = [job["id"] for job in listed if job["state"] == "running"]
    if len(running) != 1:
        which = f"Name one of {', '.join(running)}." if running else "`rangefetch jobs` lists those that have ended."
        raise click.UsageError(f"{counted(len(running), 'job')} running. {which}")
    return running[0]


def _lines(listing: JobList) -> Iterator[str]:
    listed = listing["jobs"] + listing["plans"]
    yield from _jobs(listed) if listed else ["No jobs."]
    rows = [("PIN", "FILES", "ON DISK", "EXPIRES", "OWNER", "MADE")]
    for pin in listing["pins"]:
        end = "never" if pin["expires"] is None else f"in {format_duration(max(pin['expires'] - time.time(), 0))}"
        made = ago(created) if (created := pin["created"]) else "-"
        rows.append((pin["name"], f"{pin['files']:,}", format_size(pin["bytes"]), end, pin["owner"] or "-", made))
    if listing["pins"]:
        yield from ("", *table(rows))


def _jobs(listed: list[JobInfo]) -> Iterator[str]:
    rows = [("ID", "STATE", "PROGRESS", "FAILED", "STARTED", "OWNER", "NAME")]
    for job in listed:
        state = job.get("phase") or ("following" if job["state"] == "running" else job["state"])
        made = ago(job["created"]), job["owner"] or "-"
        rows.append((job["id"], state, _progress(job), f"{job['failures']:,}", *made, job["name"]))
    return table(rows)


def _progress(job: JobInfo) -> str:
    if job["kind"] == "plan":
        return f"read {job['position']:,} of {job['reads']:,}"
    if job["phase"] in ("receiving", "sizing"):
        return f"{job['sized_files']:,} of {counted(job['files'], 'file')}"
    return f"{format_size(job['done_bytes'])} of {format_size(job['total_bytes'])}"
