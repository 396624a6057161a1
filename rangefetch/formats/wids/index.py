"""The JSON index of a wids dataset: which shards it has, where they are, and what they should hold."""

import json
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from rangefetch import schemes
from rangefetch.errors import Invalid, printable
from rangefetch.urls import redact

MAX_INDEX = 256 * 1024 * 1024
"""The largest index that a caller should fetch."""

_ABSOLUTE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]*://|pipe:")
_MD5 = re.compile(r"[0-9a-f]{32}")
_JSON_TYPES: dict[type, str] = {dict: "an object", list: "a list", str: "a string", type(None): "nothing"}


@dataclass(frozen=True, slots=True)
class WidsShard:
    url: str
    nsamples: int
    filesize: int | None = None
    md5sum: str | None = None


@dataclass(frozen=True)
class WidsIndex:
    """`base` is what the index declares at its top level. wids ignores it, and so do `shards`."""

    name: str | None
    shards: tuple[WidsShard, ...]
    base: str | None = None


def parse_index(data: bytes, url: str, load: Callable[[str], bytes], base: str | None = None) -> WidsIndex:
    """The index that was read from `url` (or a local path), with its shards in wids' order.

    Relative shards lie beside the index, or under `base`. `load(url)` fetches each index that it refers to.
    """
    document = _document(data, url)
    if (version := document.get("wids_version")) != 1:
        raise _malformed(url, "wids_version", "1", version)
    folder = _folder(url)
    shards = list(_shards(document.get("shardlist", []), base or folder, url, "shardlist"))
    for number, part in enumerate(_expect(document.get("datasets", []), list, url, "datasets")):
        place, part_url, part_folder = f"datasets[{number}].", url, base or folder
        if "source_url" in _expect(part, dict, url, place[:-1]):
            part_url = resolve(folder, _expect(part["source_url"], str, url, place + "source_url"))
            part, place, part_folder = _document(load(part_url), part_url), "", _folder(part_url)
            if "source_url" in part:
                raise _malformed(part_url, "source_url", "no second reference", part["source_url"])
        if part.get("base") is not None:
            part_folder = resolve(part_folder, _expect(part["base"], str, part_url, place + "base"))
        shards += _shards(part.get("shardlist"), part_folder, part_url, place + "shardlist")
    if not shards:
        raise Invalid(f"{redact(url)}: the wids index lists no shards")
    name, declared = document.get("name"), document.get("base")
    return WidsIndex(
        name if isinstance(name, str) else None,
        tuple(shards),
        resolve(folder, declared) if isinstance(declared, str) and declared else None,
    )


def resolve(folder: str, reference: str) -> str:
    """Where a shard's `url` points from a folder, which is a URL or a local path."""
    if _ABSOLUTE.match(reference):
        return reference
    scheme, separator, rest = folder.partition("://")
    if not separator:
        return posixpath.normpath(posixpath.join(folder, reference))
    path, mark, query = (reference, "", "") if _is_literal(folder) else reference.partition("?")
    if scheme.lower() not in (*schemes.PUBLIC, "file"):  # A source has no host to keep.
        return f"{scheme}://{posixpath.normpath(posixpath.join('/', rest, path)).lstrip('/')}{mark}{query}"
    host, _, inside = rest.partition("/")
    return f"{scheme}://{host}{posixpath.normpath(posixpath.join('/' + inside, path))}{mark}{query}"


def _is_literal(url: str) -> bool:
    return "://" not in url or schemes.of(url).literal


def _folder(url: str) -> str:
    path = url if _is_literal(url) else url.partition("?")[0]
    return path[: path.rfind("/") + 1]


def _document(data: bytes, url: str) -> dict[str, Any]:
    try:
        document = json.loads(data)
    except (ValueError, RecursionError) as error:
        raise Invalid(f"{redact(url)}: expected a wids index, but it is not JSON: {error}") from None
    return dict(_expect(document, dict, url, "the top level"))


def _shards(entries: object, folder: str, url: str, place: str) -> Iterator[WidsShard]:
    for number, entry in enumerate(_expect(entries, list, url, place)):
        at = f"{place}[{number}]"
        reference = _expect(_expect(entry, dict, url, at).get("url"), str, url, f"{at}.url").strip()
        if not reference:
            raise _malformed(url, f"{at}.url", "a URL", reference)
        filesize, md5sum = entry.get("filesize"), entry.get("md5sum") or None
        if md5sum is not None and not _MD5.fullmatch(md5sum := str(md5sum).strip().lower()):
            raise _malformed(url, f"{at}.md5sum", "32 hex digits", md5sum)
        yield WidsShard(
            resolve(folder, reference),
            _count(entry.get("nsamples"), url, f"{at}.nsamples"),
            None if filesize is None else _count(filesize, url, f"{at}.filesize"),
            md5sum,
        )


def _count(value: object, url: str, place: str) -> int:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if type(value) is not int or not 0 <= value < 2**63:
        raise _malformed(url, place, "a whole number, 0 or more", value)
    return value


def _expect(value: object, kind: type, url: str, place: str) -> Any:
    if not isinstance(value, kind):
        raise _malformed(url, place, _JSON_TYPES[kind], value)
    return value


def _malformed(url: str, place: str, expected: str, found: object) -> Invalid:
    if isinstance(found, str):
        shown = f"'{printable(redact(found), 80)}'"
    else:
        shown = _JSON_TYPES.get(type(found)) or str(found)
    return Invalid(f"{redact(url)}: {place} of the wids index: expected {expected}, found {printable(shown)}")
