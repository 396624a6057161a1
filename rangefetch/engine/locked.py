"""Comparing a version with all that a lock records of it. No I/O."""

from rangefetch.errors import ObjectChanged
from rangefetch.origin.target import Target
from rangefetch.origin.version import Validator, Version
from rangefetch.protocol.lock import LockedFile


def version_of(file: LockedFile) -> Version:
    validator = Validator(file.etag, file.modified, file.identity)
    return Version(file.size, {"": validator} if validator else {}, file.first_page)


def is_locked_version(file: LockedFile, target: Target, version: Version) -> bool:
    """More than the size must agree, unless the source says that its files never change."""
    if file.size != version.size or _other_contents(file, version):
        return False
    if target.immutable or not file.size:
        return True
    wanted = version_of(file)
    shows_more = (wanted.sample and version.sample) or (wanted.validators and "" in version.validators)
    return bool(shows_more) and wanted.admits(version)


def _other_contents(file: LockedFile, version: Version) -> str:
    if file.first_page and version.sample and file.first_page != version.sample:
        return "other first bytes"
    differing = (name for name, value in (version.digests or {}).items() if file.digests.get(name, value) != value)
    return next((f"another {name}" for name in differing), "")


def difference(file: LockedFile, target: Target, found: Version) -> ObjectChanged:
    wanted = version_of(file)
    other = f" and {how}" if (how := _other_contents(file, found)) and wanted.size == found.size else ""
    return ObjectChanged(f"{target}: the lock has {wanted}, and it is now {found}{other}.").because("changed")
