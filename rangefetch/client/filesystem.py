"""The `rangefetch://` file system of fsspec. A path is a whole URL: `rangefetch://s3://bucket/key`.

fsspec's own `exists`, `isdir` and `walk` take any error for absence. Here only NotFound means that.

A name that is given with `rangefetch://` keeps it, and so does every name that comes back for it. Programs open such
names again, and fsspec would send a bare URL straight to its origin.
"""

import contextlib
import operator
import os
import re
from collections.abc import Iterable, Iterator
from datetime import datetime, timezone
from typing import Any, NoReturn
from urllib.parse import quote, unquote

from fsspec.callbacks import DEFAULT_CALLBACK
from fsspec.spec import AbstractBufferedFile, AbstractFileSystem
from fsspec.utils import isfilelike, stringify_path
from xxhash import xxh3_128_intdigest

from rangefetch import schemes
from rangefetch.client.client import Client
from rangefetch.client.fetcher import IsBucket
from rangefetch.client.listing import without_markers
from rangefetch.client.threads import concurrently
from rangefetch.errors import Denied, Error, Invalid, NotFound, Unavailable
from rangefetch.urls import WEB, redact

Info = dict[str, Any]

_PROTOCOL = "rangefetch://"
_THREADS = 32
_NOT_PLAIN = re.compile(r"%(?=[0-9A-Fa-f]{2})|[\x00-\x1f\x7f]|\s$")


class _SocketVariable:
    """Part of the key under which fsspec reuses an instance, so that none outlives a change of daemon."""

    def __get__(self, *_: object) -> str | None:
        return os.environ.get("RANGEFETCH_SOCKET")


def _url(path: Any) -> str:
    url = str(stringify_path(path)).removeprefix(_PROTOCOL)
    scheme, _, rest = url.partition("://")
    has_folders = schemes.of(scheme).listable or (scheme.lower() not in WEB and "?" not in rest)
    return url.rstrip("/") if has_folders and rest.strip("/") else url


def _spelled_like(path: Any, url: str) -> str:
    return _PROTOCOL + url if stringify_path(path).startswith(_PROTOCOL) else url


def _named_like(path: Any, info: Info) -> Info:
    return info | {"name": _spelled_like(path, info["name"])}


def _as_folder(url: str) -> str:
    return url if url.endswith("://") else f"{url}/"


def _as_listed(url: str) -> str:
    """A source's path is percent-encoded. fsspec matches and copies by name, so only what has to be stays encoded."""
    if schemes.of(url).name:
        return url
    return _NOT_PLAIN.sub(lambda found: quote(found[0]), unquote(url))


def _info(name: str, size: int | None) -> Info:
    if size is None:
        return {"name": name if name.endswith("://") else name.rstrip("/"), "size": 0, "type": "directory"}
    return {"name": name, "size": size, "type": "file"}


class RangefetchFileSystem(AbstractFileSystem):  # type: ignore[misc]
    """Read-only. Like a Client, an instance keeps the version of an object that it first saw."""

    protocol = "rangefetch"
    _extra_tokenize_attributes = ("_default_socket",)
    _default_socket = _SocketVariable()

    def __init__(self, socket: str | None = None, **options: Any) -> None:
        super().__init__(**options)
        self._socket = socket
        self._client = Client(socket)

    @classmethod
    def _strip_protocol(cls, path: Any) -> Any:
        if isinstance(path, list):
            return [cls._strip_protocol(each) for each in path]
        return _spelled_like(path, _url(path))

    def _can_list(self, url: str) -> bool:
        return self._client.control.can_list(url)

    def invalidate_cache(self, path: str | None = None) -> None:
        """Accept the current version of every object. Open files keep theirs."""
        self._client = Client(self._socket)

    # Reading

    def _open(self, path: str, mode: str = "rb", **options: Any) -> "_File":
        if mode != "rb":
            self._refuse(path)
        return _File(self, self._client, path, options)

    def cat_file(self, path: str, start: int | None = None, end: int | None = None, **_: Any) -> bytes:
        url = _url(path)
        return self._client.read(url, *_clip(self._client.size(url), start, end))

    def cat_ranges(
        self, paths: list[str], starts: Any, ends: Any, max_gap: int | None = None, on_error: str = "return", **_: Any
    ) -> list[bytes | Error]:
        """Misses are fetched together. As in all of fsspec, errors are items unless `on_error="raise"`."""
        if isinstance(paths, str):
            raise Invalid("cat_ranges takes a list of paths, with one for each range")
        urls = list(map(_url, paths))
        starts, ends = (list(edge) if isinstance(edge, Iterable) else [edge] * len(urls) for edge in (starts, ends))
        if not len(urls) == len(starts) == len(ends):
            raise Invalid(f"cat_ranges got {len(urls)} paths, {len(starts)} starts and {len(ends)} ends")
        wanted = list(zip(urls, starts, ends, strict=True))
        try:
            distinct = list(dict.fromkeys(urls))
            sizes = dict(zip(distinct, concurrently(self._client.size, distinct, _THREADS), strict=True))
            return list(self._client.read_many([(url, *_clip(sizes[url], *edges)) for url, *edges in wanted]))
        except Error:
            if on_error != "return":
                raise
        given_up: dict[str, Error] = {}

        def attempt(one: tuple[str, int | None, int | None]) -> bytes | Error:
            try:
                return given_up.get(one[0]) or self.cat_file(*one)
            except Unavailable as error:  # That took a whole deadline, so the object's other ranges fail at once.
                return given_up.setdefault(one[0], error)
            except Error as error:
                return error

        return concurrently(attempt, wanted, _THREADS)

    def get_file(self, rpath: str, lpath: Any, callback: Any = DEFAULT_CALLBACK, outfile: Any = None, **_: Any) -> None:
        """As one read, so that the object's digests are compared. A file that fails is not left behind."""
        if isfilelike(lpath):
            outfile = lpath
        elif self.isdir(rpath):
            return os.makedirs(lpath, exist_ok=True)
        callback.set_size(size := self._client.size(url := _url(rpath)))
        if outfile is None:
            os.makedirs(os.path.dirname(lpath) or ".", exist_ok=True)
        with contextlib.nullcontext(outfile) if outfile is not None else open(lpath, "wb") as file:
            try:
                for piece in self._client.stream(url, 0, size):
                    file.write(piece)
                    callback.relative_update(len(piece))
            except Error:
                if outfile is None:
                    os.unlink(lpath)
                raise
        return None

    def get(self, rpath: Any, lpath: Any, *args: Any, **options: Any) -> None:
        if isinstance(rpath, str) and "?" in rpath and not self._can_list(_url(rpath)):
            # fsspec would take the query for a glob, and so `lpath` for a folder.
            if os.path.isdir(lpath := stringify_path(lpath)) or lpath.endswith("/"):
                lpath = os.path.join(lpath, rpath.partition("?")[0].rpartition("/")[2])
            rpath, lpath = [rpath], [lpath]
        super().get(rpath, lpath, *args, **options)

    # Listing

    def info(self, path: str, **_: Any) -> Info:
        url = _url(path)
        try:
            size = None if url.endswith("://") and self._can_list(url) else self._client.size(url)
        except IsBucket:
            next(self._client.listing(f"{url}/"), None)  # Raises unless the bucket exists.
            size = None
        except NotFound:
            if not self._has_contents(url):
                raise
            size = None
        return _info(_spelled_like(path, url), None if size == 0 and self._has_contents(url) else size)

    def _has_contents(self, url: str) -> bool:
        try:
            return self._can_list(url) and next(self._client.listing(f"{url}/"), None) is not None
        except Denied:
            return False

    def ukey(self, path: str) -> str:
        return self._client.version(_url(path))

    def checksum(self, path: str) -> int:
        """It differs whenever the contents do."""
        url = _url(path)
        files = self.find(url) if self.isdir(url) else [url]
        versions = concurrently(self._client.version, list(files), _THREADS)
        return xxh3_128_intdigest(" ".join(versions).encode())

    def modified(self, path: str) -> datetime:
        url = _url(path)
        return datetime.fromtimestamp(0, timezone.utc) if self.isdir(url) else self._client.modified(url)

    def _type(self, path: str) -> str | None:
        try:
            return str(self.info(path)["type"])
        except NotFound:
            return None

    def exists(self, path: str, **_: Any) -> bool:
        return self._type(path) is not None

    def isfile(self, path: str) -> bool:
        return self._type(path) == "file"

    def isdir(self, path: str) -> bool:
        return self._can_list(_url(path)) and self._type(path) == "directory"

    def _entries(self, folder: str, recursive: bool) -> Iterator[Info]:
        for url, size in without_markers(self._client.listing(_as_folder(folder), recursive)):
            # Consoles make a folder as an empty object with a slash at its end.
            if (url := _as_listed(url)).rstrip("/") != _as_listed(folder):
                yield _info(url, None if url.endswith("/") else size)

    def ls(self, path: str, detail: bool = True, **_: Any) -> list[Info] | list[str]:
        url = _url(path)
        if not self._can_list(url):
            if url.endswith("/") or not self.exists(url):
                raise _unlistable(url)
            entries = [self.info(url)]
        elif not (entries := sorted(self._entries(url, False), key=operator.itemgetter("name"))):
            entries = [info] if (info := self.info(url))["type"] == "file" else []
        entries = [_named_like(path, entry) for entry in entries]
        return entries if detail else [entry["name"] for entry in entries]

    def walk(
        self, path: str, maxdepth: int | None = None, topdown: bool = True, on_error: Any = None, **options: Any
    ) -> Any:
        return super().walk(path, maxdepth, topdown, on_error or "raise", **options) if self.exists(path) else iter(())

    def find(
        self, path: str, maxdepth: int | None = None, withdirs: bool = False, detail: bool = False, **_: Any
    ) -> dict[str, Info] | list[str]:
        """One listing, where fsspec's own would take one for each folder."""
        if maxdepth is not None and maxdepth < 1:
            raise Invalid(f"maxdepth must be at least 1, not {maxdepth}")
        root = _url(path)
        root = _as_listed(root) if self._can_list(root) else root
        found: dict[str, Info] = {}
        for entry in self._entries(root, maxdepth != 1) if self._can_list(root) else ():
            steps = entry["name"][len(_as_folder(root)) :].split("/")
            for depth in range(min(len(steps), (maxdepth or len(steps)) + 1)):
                folder = _as_folder(root) + "/".join(steps[:depth]) if depth else root
                found.setdefault(folder, _info(folder, None))
            if maxdepth is None or len(steps) <= maxdepth:
                found[entry["name"]] = entry
        if not found and self.exists(root):
            found[root] = self.info(root)
        wanted = (_named_like(path, found[name]) for name in sorted(found) if withdirs or found[name]["type"] == "file")
        found = {entry["name"]: entry for entry in wanted}
        return found if detail else list(found)

    def glob(self, path: str, maxdepth: int | None = None, **options: Any) -> Any:
        url = _url(path)
        if self._can_list(url):
            return super().glob(path, maxdepth, **options)
        if "*" in url.partition("?")[0]:
            raise _unlistable(url)
        return self.find(path, detail=options.get("detail", False))  # `?` and `[` are the URL's own.

    # Writing

    def _refuse(self, path: str, *_: Any, **__: Any) -> NoReturn:
        raise Denied(f"rangefetch only reads. Write to {redact(_url(str(path)))} directly.")

    rm = rm_file = mkdir = makedirs = rmdir = mv = cp_file = _refuse


def _unlistable(url: str) -> Invalid:
    return Invalid(f"{redact(url)} cannot be listed: it is on a web server, or in no source that the daemon has.")


def _clip(size: int, start: int | None, end: int | None) -> tuple[int, int]:
    """The offset and length of a slice."""
    first, last, _ = slice(start, end).indices(size)
    return first, max(last - first, 0)


class _File(AbstractBufferedFile):  # type: ignore[misc]
    """fsspec's read-ahead is off unless it is asked for, because it makes every random read megabytes long."""

    def __init__(self, fs: RangefetchFileSystem, client: Client, path: str, options: dict[str, Any]) -> None:
        self._client, self._url = client, _url(path)
        self._reader = client.open(self._url)
        cache = {"cache_type": options.get("cache_type") or "none", "cache_options": options.get("cache_options")}
        super().__init__(fs, path, "rb", options.get("block_size"), size=self._reader.size, **cache)

    def _fetch_range(self, start: int, end: int) -> bytes:
        return self._client.read(self._url, *_clip(self.size, start, end))

    def readline(self, size: int = -1) -> bytes:
        self._reader.seek(self.loc)
        line = self._reader.readline(size)
        self.loc += len(line)
        return line

    def __repr__(self) -> str:
        return f"<rangefetch file {redact(self._url)}>"

    __str__ = __repr__
