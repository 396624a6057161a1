"""WebDataset's rule for which members of a tar make one sample.

A name splits into key and extension at the first dot of its last path step, and consecutive files with one
key are a sample. Left out, without ending the sample around them, are: whatever is not a file, names with no
extension, hidden files (macOS's `._x.jpg` and `.DS_Store`), and everything under a top-level `__name__`.
"""

import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from rangefetch.parsers.tar import Kind, Member

_METADATA = re.compile(r"__[^/]*__(?:$|/)")


@dataclass(frozen=True)
class Sample:
    """`first` and `last` are the positions in the tar's listing of the first and last field."""

    key: str
    fields: tuple[tuple[str, Member], ...]
    first: int
    last: int

    @property
    def repeated(self) -> str | None:
        """An extension that occurs twice, which makes the sample ambiguous: webdataset raises at it."""
        seen = set()
        for extension, _ in self.fields:
            if extension in seen:
                return extension
            seen.add(extension)
        return None


def split_name(name: str) -> tuple[str, str] | None:
    """The key and the lower-case extension, or None for a name that belongs to no sample."""
    folder, slash, base = name.rpartition("/")
    stem, dot, extension = base.partition(".")
    if not stem or not dot or _METADATA.match(name):
        return None
    return folder + slash + stem, extension.lower()


def group(members: Iterable[Member]) -> Iterator[Sample]:
    key, first, last = "", 0, 0
    fields: list[tuple[str, Member]] = []
    for position, member in enumerate(members):
        parts = split_name(member.name) if member.kind in (Kind.FILE, Kind.SPARSE) else None
        if parts is None:
            continue
        if parts[0] != key:
            if fields:
                yield Sample(key, tuple(fields), first, last)
            key, first, fields = parts[0], position, []
        fields.append((parts[1], member))
        last = position
    if fields:
        yield Sample(key, tuple(fields), first, last)
