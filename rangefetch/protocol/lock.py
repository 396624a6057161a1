"""A lock file: a line with its format and its number of files, and then a line of JSON for each, sorted. No I/O."""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, fields
from typing import Any

import xxhash

from rangefetch import urls
from rangefetch.decoding import lines_of
from rangefetch.errors import Invalid, printable

FORMAT = 2
"""A lock with no names and no queries is written in format 1, which has neither."""
MARK = "rangefetch_lock"
MAX_SIZE = 1 << 30
NO_SECRETS = (
    "a lock holds no password, and no query that could be a secret. Put those in a source, or give the source "
    "ignore_query = true."
)

Listings = dict[str, list[str]]
"""The prefixes that a run listed, each with the folders that it found there, by their names in the prefix's folder."""


@dataclass(frozen=True, slots=True)
class LockedFile:
    url: str
    size: int
    etag: str = ""
    modified: str = ""
    identity: str = ""
    """The store's own name for the contents."""
    revision: str = ""
    """By which the store can be asked for this version once it has been replaced."""
    first_page: str = ""
    """A digest, for origins and mirrors that do not have the same labels."""
    digests: Mapping[str, str] = field(default_factory=dict)
    samples: int | None = None
    array: list[Any] | None = None
    """The dtype, offset and count that its header declares. Empty if it has no header."""
    index: bool = False
    order: list[int] | None = None
    """Its places among the training data, where that is not simply every file but the indexes, sorted."""
    name: str = ""
    """What its list called it."""

    @property
    def called(self) -> str:
        return self.name or (self.url.partition("?")[0] if urls.has_secrets(self.url) else self.url)

    def to_json(self) -> dict[str, Any]:
        values = ((name, getattr(self, name)) for name in _NAMES)
        return {name: value for name, value in values if value is not False and value not in (None, "", {})}

    @classmethod
    def from_json(cls, row: object) -> "LockedFile":
        if not isinstance(row, dict) or not {"url", "size"} <= row.keys():
            raise Invalid("it is not an object with a url and a size")
        for name, value in row.items():
            if name not in _NAMES:
                raise Invalid(f"it has the unknown key '{printable(name, 40)}'")
            if not _RULES.get(name, _is_text)(value):
                raise Invalid(f"its {name} is malformed")
        if not urls.can_be_locked(url := urls.normalize(row["url"])):
            raise Invalid("its url has a password, or a query that could be a secret")
        values: dict[str, Any] = row | {"url": url}
        return cls(**values)

    def is_same_version(self, other: "LockedFile") -> bool:
        own, theirs = (one.identity or one.etag or one.modified for one in (self, other))
        return (self.size, own, self.first_page) == (other.size, theirs, other.first_page)


def _is_text(value: object) -> bool:
    return isinstance(value, str) and value.isprintable()


def _is_count(value: object) -> bool:
    return type(value) is int and 0 <= value < 1 << 62


def _is_array(value: object) -> bool:
    return value == [] or (
        isinstance(value, list) and len(value) == 3 and _is_text(value[0]) and all(map(_is_count, value[1:]))
    )


_NAMES = [one.name for one in fields(LockedFile)]
_HEX = re.compile("[0-9a-f]+")
_RULES: dict[str, Callable[[Any], bool]] = {
    "url": lambda value: isinstance(value, str),
    "name": lambda value: isinstance(value, str),
    "size": _is_count,
    "samples": _is_count,
    "digests": lambda value: (
        isinstance(value, dict) and all(_is_text(one) and _HEX.fullmatch(one) for one in value.values())
    ),
    "array": _is_array,
    "index": lambda value: isinstance(value, bool),
    "order": lambda value: isinstance(value, list) and all(map(_is_count, value)),
}


def lines(
    files: Iterable[LockedFile], listed: Iterable[LockedFile] = (), listings: Listings | None = None
) -> Iterator[str]:
    """A run's first line also has its `listings`, and the `listed` files that it saw there and did not read."""
    ordered, beside = (sorted(some, key=lambda file: file.url) for some in (files, listed))
    is_simple = not any(file.name or urls.has_secrets(file.url) for file in ordered)
    head: dict[str, object] = {MARK: 1 if is_simple else FORMAT, "files": len(ordered)}
    if listings is not None:
        head |= {"listings": dict(sorted(listings.items())), "listed": [file.to_json() for file in beside]}
    yield json.dumps(head) + "\n"
    for file in ordered:
        yield json.dumps(file.to_json()) + "\n"


def parse(text: str, *, with_listed: bool = False) -> list[LockedFile]:
    """Raises Invalid, with a message that begins with the line."""
    listed: dict[str, LockedFile] = {}
    found: dict[str, LockedFile] = {}
    count, number = None, 1
    try:
        for number, line in enumerate(lines_of(text), 1):  # noqa: B007
            if not line.strip():
                continue
            if count is None:
                count = _count(head := _json(line))
                listed = {file.url: file for file in _listed(head)} if with_listed else {}
            elif found.setdefault((file := LockedFile.from_json(_json(line))).url, file) is not file:
                raise Invalid(f"{urls.redact(file.url)} is listed twice")
        if count != len(found):
            said = "it is empty" if count is None else f"it ends after {len(found):,} files"
            raise Invalid(said + ("" if count is None else f", and its first line says {count:,}"))
    except Invalid as error:
        raise Invalid(f"line {number}: {error}") from None
    found = listed | found
    return [found[url] for url in sorted(found)]


def listings_in(text: str) -> Any:
    """Of a lock that `parse` accepts. The daemon judges their shape."""
    return json.loads(text.lstrip().partition("\n")[0]).get("listings")


def _listed(head: Any) -> Iterator[LockedFile]:
    if not isinstance(rows := head.get("listed", []), list):
        raise Invalid("its listed files are malformed")
    return map(LockedFile.from_json, rows)


def _json(line: str) -> object:
    try:
        return json.loads(line)
    except (ValueError, RecursionError):
        conflict = line.startswith(("<<<<<<<", "=======", ">>>>>>>"))
        raise Invalid("it is the mark of a merge conflict" if conflict else "it is not valid JSON") from None


def _count(head: object) -> int:
    if not isinstance(head, dict) or not _is_count(head.get(MARK)) or not head[MARK]:
        raise Invalid("it is not the start of a rangefetch lock")
    if head[MARK] > FORMAT:
        raise Invalid(f"the lock has format {head[MARK]}, and this rangefetch reads format {FORMAT}. Upgrade it")
    if not _is_count(head.get("files")):
        raise Invalid("it does not say how many files there are")
    return int(head["files"])


def sequence(files: list[LockedFile]) -> list[str]:
    """The training data, in the order of the corpus that was locked, and with its repeats."""
    if all(file.order is None for file in files):
        return [file.url for file in files if not file.index]
    return [url for _, url in sorted((place, file.url) for file in files for place in file.order or ())]


def digest(files: Iterable[LockedFile]) -> str:
    """Equal for two locks that have the same versions of the same files."""
    versions = (
        f"{file.url} {file.size} {file.identity} {file.etag} {file.modified} {file.first_page}" for file in files
    )
    return xxhash.xxh3_64_hexdigest("\n".join(versions).encode(errors="replace"))
