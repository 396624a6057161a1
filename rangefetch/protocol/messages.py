"""The JSON bodies of the control routes."""

from __future__ import annotations

from typing import Any, Literal, TypedDict

from rangefetch.errors import printable


class Hello(TypedDict):
    version: str
    protocol: int
    key: str  # The secret that a TCP address needs on this system, if it needs one.
    deadline: float
    format: int  # Of the segment files.
    objects: list[str]  # The folders that hold them, one for each disk.
    shards: int
    sources: list[str]
    listable: list[str]  # Those of the sources that can be listed.
    literal: list[str]  # Those in which `?` and `#` are parts of a name.
    offline: bool


VersionQuestion = Literal["confirm", "served", "origin", "digests"]


class VersionInfo(TypedDict, total=False):
    """About one URL: an error, or else what its request's `ask` names. `server/versions.py` explains those."""

    error: str
    message: str
    reason: str
    confirmed: bool  # For "confirm".
    names: list[str]  # For "served" and "digests": the ETags by which a Client may know it.
    file_name: str  # For "served", if its origin names it in Content-Disposition.
    digests: list[tuple[str, str]]  # For "digests".
    file: dict[str, Any]  # For "origin": a LockedFile.
    head: str  # For "origin": its first bytes, in base64.


class WaitInfo(TypedDict):
    reader: str
    pid: int | None
    job: str
    url: str
    origin: str
    seconds: float
    stalled_seconds: float  # Since its last progress.
    cause: str
    tries: int
    gives_up_in_seconds: float | None


class ReloadInfo(TypedDict):
    changed: list[str]
    needs_restart: list[str]


class JobRequest(TypedDict, total=False):
    kind: Literal["job", "plan"]
    name: str
    pin: str | None
    pin_seconds: float | None
    rate: int | None
    dry_run: bool
    attended: bool
    """For a plan whose sender keeps asking about it. It expires soon after the sender has gone, and not before."""


class JobInfo(TypedDict, total=False):
    """A job, which fetches all its reads, or a plan, which stays a window ahead of a reader."""

    id: str
    kind: Literal["job", "plan"]
    name: str
    state: Literal["running", "done", "failed", "refused", "cancelled", "expired"]
    created: float
    owner: str  # Empty if its stored form has none.
    waits: list[WaitInfo]  # Only in a reply about one job, while some of its fetches make no progress.
    fetched_bytes: int
    failures: int
    errors: list[str]  # This and the next are only in a reply about one job, and empty until it has ended.
    failed_files: list[int]  # Numbered in the order in which their URLs were sent.
    accepted: bool  # In the reply to a piece of reads: False if it must be sent again later.
    # Of a job:
    phase: Literal["receiving", "sizing", "fetching", "verifying"] | None
    reason: str
    pin: str | None
    pinned: bool
    dry_run: bool
    urls_lost: int  # URLs with secrets are not stored, so a restart loses them.
    files: int
    sized_files: int
    total_bytes: int
    cached_bytes: int
    done_bytes: int
    verified_bytes: int  # Of the objects that have digests.
    bytes_to_verify: int  # What those objects have in all.
    uncompared: int  # The objects whose stores did not say what their checksums are.
    needed_bytes: int
    available_bytes: int
    # Of a plan:
    reads: int
    position: int
    wants_more: bool


class PinInfo(TypedDict):
    name: str
    files: int
    bytes: int
    expires: float | None
    owner: str
    created: float | None


class JobList(TypedDict):
    jobs: list[JobInfo]
    plans: list[JobInfo]
    pins: list[PinInfo]


class CachedObject(TypedDict):
    url: str
    etag: str
    size: int
    on_disk: int
    pinned: bool


class RemovalInfo(TypedDict):
    removed: int
    freed: int  # Bytes.
    pinned: int


class VerificationInfo(TypedDict):
    checked: int  # Bytes.
    damaged: list[str]


class DiskStatus(TypedDict):
    folder: str
    state: str
    reason: str
    size_bytes: int
    free_bytes: int
    min_free_bytes: int


def not_caching(folder: str, reason: str) -> str:
    """What a daemon, a run or a mount says at its start about a disk whose state is not "ok"."""
    return printable(f"Nothing new is cached in {folder}: {reason.rstrip('.')}.", 2000)


class CacheStatus(TypedDict):
    dir: str
    state: str
    reason: str
    size_bytes: int
    pinned_bytes: int
    capacity_bytes: int
    max_bytes: int
    free_bytes: int
    min_free_bytes: int
    evicted_bytes: int
    corruptions: int
    errors: int
    disks: list[DiskStatus]


class OriginStatus(TypedDict):
    up: bool
    requests: int
    received_bytes: int
    retries: int
    hedges: int
    failures: dict[str, int]
    recent_latency_seconds: dict[str, float]


class FailureInfo(TypedDict):
    time: float
    url: str
    reason: str
    detail: str


class DaemonStatus(TypedDict):
    version: str
    protocol: int
    pid: int
    workers: int
    uid: int
    uptime_seconds: float
    socket: str
    offline: bool
    locked: str | None
    lock_digest: str | None
    listen: list[str]
    load: dict[str, int]
    cache: CacheStatus
    served_bytes: dict[str, int]
    failed_reads: dict[str, int]
    objects_changed: int
    waiting: dict[str, float]
    waits: list[WaitInfo]
    refusals: dict[str, int]
    origins: dict[str, OriginStatus]
    latest_failures: list[FailureInfo]
    jobs: list[JobInfo]
