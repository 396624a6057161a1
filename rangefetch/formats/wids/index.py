"""The JSON index of a wids dataset: which shards it has, where they are, and what they should hold."""

import contextlib
import posixpath
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from rangefetch import schemes
from rangefetch.errors import Invalid
from rangefetch.parsers import fields
from rangefetch.urls import redact

_ABSOLUTE = re.compile(r"[A-Za-z0-9][A-Za-z0-9._+-]*://|pipe:")
_MD5 = re.compile(r"[0-9a-f]{32}")


@dataclass(frozen=True, slots=True)
class WidsShard:
    url: str
    nsamples: int
    filesize: int | None = None
    md5sum: str | None = None


@dataclass(frozen=True)
class WidsIndex:
    """`base` is what the index declares at its top level. wids ignores it, and so do `shards`."""

    shards: tuple[WidsShard, ...]
    base: str | None = None


def parse_index(root: object, url: str, load: Callable[[str], object], base: str | None = None) -> WidsIndex:
    """The index whose JSON was read from `url` (or a local path), with its shards in wids' order.

    Relative shards lie beside the index, or under `base`. `load(url)` gives the JSON of each index that it refers to.
    """
    folder = _folder(url)
    with _naming(url):
        document = fields.table(root, "the top level")
        if (version := document.get("wids_version")) != 1:
            raise fields.wrong(version, "wids_version", "1")
        shards = list(_shards(document.get("shardlist", []), base or folder, "shardlist"))
        for number, item in enumerate(fields.items(document.get("datasets", []), "datasets")):
            if "source_url" not in (part := fields.table(item, place := f"datasets[{number}]")):
                shards += _dataset(part, base or folder, f"{place}.")
                continue
            nested = load(nested_url := resolve(folder, fields.text(part["source_url"], f"{place}.source_url")))
            with _naming(nested_url):
                shards += _dataset(fields.table(nested, "the top level"), _folder(nested_url), "")
        if not shards:
            raise Invalid("the wids index lists no shards")
    declared = document.get("base")
    return WidsIndex(tuple(shards), resolve(folder, declared) if isinstance(declared, str) and declared else None)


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


@contextlib.contextmanager
def _naming(url: str) -> Iterator[None]:
    try:
        yield
    except Invalid as error:
        raise Invalid(f"{redact(url)}: {error}") from None


def _dataset(part: dict[str, object], folder: str, place: str) -> Iterator[WidsShard]:
    if "source_url" in part:
        raise fields.wrong(part["source_url"], "source_url", "no second reference")
    if part.get("base"):
        folder = resolve(folder, fields.text(part["base"], f"{place}base"))
    return _shards(part.get("shardlist"), folder, f"{place}shardlist")


def _shards(entries: object, folder: str, place: str) -> Iterator[WidsShard]:
    for number, item in enumerate(fields.items(entries, place)):
        entry = fields.table(item, at := f"{place}[{number}]")
        if not (reference := fields.text(entry.get("url"), f"{at}.url").strip()):
            raise fields.wrong(reference, f"{at}.url", "a URL")
        filesize, md5sum = entry.get("filesize"), entry.get("md5sum") or None
        if md5sum is not None and not _MD5.fullmatch(md5sum := str(md5sum).strip().lower()):
            raise fields.wrong(md5sum, f"{at}.md5sum", "32 hex digits")
        yield WidsShard(
            resolve(folder, reference),
            fields.count(entry.get("nsamples"), f"{at}.nsamples"),
            None if filesize is None else fields.count(filesize, f"{at}.filesize"),
            md5sum,
        )
