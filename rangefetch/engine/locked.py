"""Finding the version that a lock names: as the current one, or else among those that the store keeps."""

import asyncio
import contextlib

from rangefetch.clock import Clock
from rangefetch.engine.doubt import change_patience, missing_patience_within
from rangefetch.errors import Denied, Error, NotFound, ObjectChanged
from rangefetch.origin.faults import FetchState, backoff, fault_of
from rangefetch.origin.origins import Origins
from rangefetch.origin.probe import ProbeResult
from rangefetch.origin.target import Target
from rangefetch.origin.version import Validator, Version
from rangefetch.protocol.lock import LockedFile
from rangefetch.ranges import PAGE


def version_of(file: LockedFile) -> Version:
    validator = Validator(file.etag, file.modified, file.identity)
    return Version(file.size, {"": validator} if validator else {}, file.first_page)


def is_locked_version(file: LockedFile, target: Target, version: Version) -> bool:
    """More than the size must agree, unless the source says that its files never change."""
    if target.immutable or not file.size:
        return file.size == version.size
    wanted = version_of(file)
    if wanted.sample and version.sample:
        return wanted.sample == version.sample and wanted.admits(version)
    return bool(wanted.validators) and "" in version.validators and wanted.admits(version)


def difference(file: LockedFile, target: Target, found: Version) -> ObjectChanged:
    wanted = version_of(file)
    other = " and other first bytes" if str(wanted) == str(found) else ""
    return ObjectChanged(f"{target}: the lock has {wanted}, and it is now {found}{other}.").because("changed")


async def probe_old(
    origins: Origins, target: Target, state: FetchState, privileged: bool
) -> tuple[Target, ProbeResult] | None:
    """The way to the locked version, if the store still has it."""
    if target.locked is not None and target.locked.revision and not target.replicas[0].revision:
        old = origins.at_revision(target, target.locked.revision)
        with contextlib.suppress(NotFound, Denied):
            result = await origins.probe(old, state, 0, PAGE, privileged)
            if is_locked_version(target.locked, old, result.version):
                return old, result
    return None


async def probe_locked(
    origins: Origins,
    target: Target,
    state: FetchState,
    privileged: bool,
    deadline: float,
    clock: Clock,
) -> tuple[Target, ProbeResult]:
    """The object is known to have existed, so another answer must last as long as for any known object."""
    file, since, progress_at, failures = target.locked, None, state.progress_at, 0
    assert file is not None
    while True:
        error: Error
        try:
            result = await origins.probe(target, state, 0, PAGE, privileged)
        except NotFound as missing:
            error = NotFound(f"{missing} The lock has {version_of(file)}.").because(missing.reason)
            patience = missing_patience_within(deadline)
        else:
            if is_locked_version(file, target, result.version):
                return target, result
            error, patience = difference(file, target, result.version), change_patience(deadline)
        if old := await probe_old(origins, target, state, privileged):
            return old
        since = clock.now() if since is None else since
        if clock.now() - since >= patience:
            raise error
        state.faults = {"": fault_of(error, target)}
        state.progress_at, state.permanent_at, state.suspects_change = progress_at, since + patience, True
        await asyncio.sleep(backoff(failures := failures + 2))
