"""What `rangefetch run` says and writes once its command has ended."""

import json
import os
from collections.abc import Iterator

from rangefetch.cli.phrases import by_count, counted, hit_ratio
from rangefetch.client.client import Client
from rangefetch.corpus import Store, locking
from rangefetch.corpus.locations import is_remote, show
from rangefetch.errors import Invalid, Unavailable, printable
from rangefetch.protocol import lock
from rangefetch.supervisor import written_lock
from rangefetch.supervisor.totals import RunTotals, hit_bytes, with_prefix
from rangefetch.units import format_duration, format_size

_LONGEST_NAME = 200  # Its draft has a longer one.
_NOTICEABLE = 0.05  # A shorter wait would be shown as 0s.


def summary(totals: RunTotals, variables: list[str], has_data: bool, has_joined: bool = False) -> Iterator[str]:
    """`variables` are those that sent the stores' clients to the daemon."""
    counts, examples = totals.counts, {name: printable(text, 2000) for name, text in totals.examples.items()}
    requests, reads = with_prefix(counts, "fault:"), with_prefix(counts, "error:")
    del requests["not_found"]  # Loaders ask for files that may not exist.
    hits = hit_ratio({"served": counts["read_bytes"], "hits": hit_bytes(counts)})
    fetched = f"{format_size(counts['origin_bytes'])} in {counted(counts['origin_requests'], 'request')}"
    yield f"served {format_size(counts['read_bytes'])} ({hits}), fetched {fetched}"
    if has_joined:
        yield "it shared a mount, whose reads count for the earliest of the runs that were using it"
    elif not (counts["read_bytes"] or reads):
        yield f"the command read nothing through the daemon. {_why_unused(totals, variables, has_data)}"
    if counts["wait_seconds"] >= _NOTICEABLE:
        waits = totals.waits_by_rank()
        worst = max(waits, key=waits.__getitem__, default=None)
        of_rank = "" if worst is None else f", and those of rank {worst} longest: {format_duration(waits[worst])}"
        yield f"its readers waited {format_duration(counts['wait_seconds'])} in all{of_rank}"
    events = [f"{counted(requests.total(), 'failed request')} ({by_count(requests)})"] if requests else []
    others = {"cache corruption": counts["corruptions"], "daemon restart": totals.restarts}
    if events := events + [counted(count, noun) for noun, count in others.items() if count]:
        yield f"{'met' if reads else 'survived'} {', '.join(events)}"
    if counts["changed"]:
        yield f"{counted(counts['changed'], 'object')} changed at the origin"
    if counts["unconfirmed"]:
        objects = counted(counts["unconfirmed"], "object")
        yield f"the origin did not answer, so the cached version was used, unconfirmed, for {objects}"
    if reads:
        first = f". The first: {examples['error']}" if "error" in examples else ""
        yield f"{counted(reads.total(), 'read')} ended in an error ({by_count(reads)}){first}"
    if counts["not_passed_on"]:
        failed = counted(counts["not_passed_on"], "request")
        yield f"{failed} could not be passed on to the store. The first: {examples.get('not_passed_on')}"


def _why_unused(totals: RunTotals, variables: list[str], has_data: bool) -> str:
    if outside := totals.examples.get("outside"):
        return f"Its reads, such as {printable(outside, 2000)}, lay outside the data. Name them with --data."
    if not has_data:
        return "Name what it reads with --data, as in --data s3://BUCKET/PREFIX/, or give it $RANGEFETCH_URL."
    if any(totals.counts[name] for name in ("passed_on", "not_passed_on", "origin_requests")):
        return "It reached the daemon, but asked for no bytes of the data."
    if not variables:
        return (
            "No variable sends this store's clients to the daemon: use --mount, the Python client or `rangefetch url`."
        )
    return (
        f"Either it read no data, or its client ignores {', '.join(variables)}, as a client does that has its own "
        "endpoint. Try --mount, or the addresses that `rangefetch url` prints under the run."
    )


def require_writable(flag: str, path: str) -> None:
    """So that a run of days does not find out at its end."""
    folder, name = os.path.split(os.path.realpath(path))
    if is_remote(path) or not os.path.isdir(folder) or not os.access(folder, os.W_OK):
        raise Invalid(
            f"{flag} {show(path)}: the file must go into a local folder that exists and that you may write to"
        )
    if os.path.exists(path or ".") and not os.path.isfile(path):
        raise Invalid(f"{flag} {show(path)}: it is not a regular file")
    if len(os.fsencode(name)) > _LONGEST_NAME:
        raise Invalid(f"{flag} {show(path)}: the file's name has more than {_LONGEST_NAME} bytes")


def require_no_other_file(lock_path: str) -> None:
    with Store(Client) as store:  # A local file needs no daemon.
        locking.read_earlier(lock_path, store)


def write_report(path: str, totals: RunTotals, exit_status: int) -> None:
    locking.write(path, [json.dumps(totals.report(exit_status), indent=2), "\n"])


def write_lock(path: str, rows: int) -> str:
    """Returns what to tell the user."""
    with open(rows, "rb", closefd=False) as file:
        file.seek(0)
        try:
            found = written_lock.from_rows(file)
        except Unavailable as error:
            raise Unavailable(f"{show(path)} was not written: {error}") from None
    if not found.read:
        raise Unavailable(f"{show(path)} was not written, because the run read no file that can be locked")
    locking.write(path, lock.lines(found.read, found.listed, found.listings))
    left_out = f", without {counted(found.written, 'file')} that the run wrote" if found.written else ""
    return f"locked {counted(len(found.read), 'file')} in {show(path)}{left_out}"
