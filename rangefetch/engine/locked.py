"""Comparing a version with all that a lock records of it. No I/O."""

from rangefetch.errors import Error, ObjectChanged, Unavailable
from rangefetch.origin.target import Target
from rangefetch.origin.version import Validator, Version
from rangefetch.protocol.lock import LockedFile


def version_of(file: LockedFile) -> Version:
    validator = Validator(file.etag, file.modified, file.identity)
    return Version(file.size, {"": validator} if validator else {}, file.first_page)


def file_of(target: Target, version: Version) -> LockedFile:
    """What a lock records of a version. Its URL may have secrets."""
    own = version.validators.get("", Validator())
    revision = version.commit if own else ""
    return LockedFile(target.unsigned_url, version.size, own.etag, own.modified, own.identity, revision, version.sample)


def is_locked_version(file: LockedFile, target: Target, version: Version) -> bool:
    """More than the size must agree, unless the source says that its files never change."""
    if file.size != version.size or _other_first_page(file, version) or _other_digest(file, version):
        return False
    if target.immutable or not file.size:
        return True
    wanted = version_of(file)
    shows_more = (wanted.sample and version.sample) or (wanted.validators and "" in version.validators)
    return bool(shows_more) and wanted.admits(version)


def _other_first_page(file: LockedFile, version: Version) -> bool:
    return bool(file.first_page and version.sample) and file.first_page != version.sample


def _other_digest(file: LockedFile, version: Version) -> str:
    """The algorithm by which the store and the lock disagree, if any."""
    return next((name for name, value in (version.digests or {}).items() if file.digests.get(name, value) != value), "")


def difference(file: LockedFile, target: Target, found: Version) -> Error:
    wanted = version_of(file)
    if (name := _other_digest(file, found)) and found.digests and wanted.admits(found):
        detail = f"its store says that its {name} is {found.digests[name]}, but the lock says {file.digests[name]}"
        return Unavailable(f"{target}: {detail}.").because("checksum")
    other = " and other first bytes" if wanted.size == found.size and _other_first_page(file, found) else ""
    return ObjectChanged(f"{target}: the lock has {wanted}, and it is now {found}{other}.").because("changed")
