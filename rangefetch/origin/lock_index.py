"""The files of the daemon's lock, found by any spelling of their URLs or of a folder above them. No I/O.

The files are put into their folders once. Only the folders' places depend on the sources, and those are found in
steps, between which reads go on. A listing looks each entry up, so its cost does not grow with the lock.
"""

import re
from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from operator import itemgetter
from typing import NamedTuple
from urllib.parse import unquote

from rangefetch import schemes, urls
from rangefetch.origin import places
from rangefetch.origin.backend import ListedObject
from rangefetch.origin.backends import Backends
from rangefetch.origin.http.responses import http_time
from rangefetch.origin.target import Replica, Target
from rangefetch.origin.version import Validator
from rangefetch.protocol.lock import LockedFile
from rangefetch.tasks import sort_in_steps

_FOLDERS_AT_ONCE = 128


class LockedFolder(NamedTuple):
    files: dict[str, LockedFile]
    """By decoded name, and then `_query`."""
    names: list[str]
    """Sorted. A file with a query is in no listing."""


def by_folder(files: Iterable[LockedFile]) -> dict[str, LockedFolder]:
    by_url = defaultdict[str, dict[str, LockedFile]](dict)
    for file in files:
        url, name = _split(file.url)
        by_url[url][name + _query(file.url)] = file
    return {
        url: LockedFolder(named, sorted(name for name in named if "\0" not in name)) for url, named in by_url.items()
    }


_Folder = tuple[str, str, str]
"""Its URL in the lock, and its target's URL and endpoint. The garbage collector leaves plain tuples alone."""


class LockedListing:
    """The locked files at any depth below a folder, with keys that are relative to the folder."""

    def __init__(self, index: "LockIndex", starts: Sequence[str]) -> None:
        self._index, self._starts = index, starts

    def first_from(self, key: str) -> ListedObject | None:
        found = [(one[0][len(at) :], one[1]) for at in self._starts if (one := self._index.first_from(at, key))]
        if not found:
            return None
        key, file = min(found, key=itemgetter(0))  # Of equal keys, that of the most exact place wins.
        validator = Validator(file.etag, file.modified, file.identity)
        return ListedObject(key, file.size, http_time(file.modified) or 0.0, validator)


class LockIndex:
    def __init__(self, locked: Mapping[str, LockedFolder], backends: Backends) -> None:
        """It is empty until the steps of `build` have been taken."""
        self._locked, self._backends = locked, backends
        self._folders: dict[str, tuple[_Folder, ...]] = {}
        """By place."""
        self._sorted_places: list[str] = []
        self._folders_at = lru_cache(maxsize=1024)(self._find_folders)

    def build(self, resolve: Callable[[str], Target]) -> Iterator[None]:
        for done, url in enumerate(self._locked, 1):
            target = resolve(url)
            for place in self._places(target.replicas, places.HUB_REVISION):
                self._folders[place] = (*self._folders.get(place, ()), (url, target.url, target.endpoint))
            if not done % _FOLDERS_AT_ONCE:
                yield
        self._sorted_places = list(self._folders)
        yield from sort_in_steps(self._sorted_places)

    def _places(self, folders: Sequence[Replica], revision: re.Pattern[str]) -> Iterator[str]:
        for folder in folders:
            yield from places.of_folder(folder, self._backends.of(folder.url).endpoint(folder.site), revision)

    def _find_folders(self, folders: tuple[Replica, ...]) -> list[_Folder]:
        return [found for place in self._places(folders, places.HUB_COMMIT) for found in self._folders.get(place, ())]

    def find(self, replicas: Sequence[Replica], endpoint: str) -> LockedFile | None:
        """The version that the object with these replicas must have, if the lock has the object."""
        url, name = _split(replicas[0].url)
        folders = self._folders_at(tuple(Replica(_split(replica.url)[0], replica.site) for replica in replicas))
        for key in name + _query(replicas[0].url), name:  # A file that is locked with no query is meant by any.
            if holders := [(named, file) for at, *named in folders if (file := self._locked[at].files.get(key))]:
                break
        if own := next((file for named, file in holders if named == [url, endpoint]), None):
            return own
        if not holders:
            if "+" not in replicas[0].url or schemes.of(url).literal:
                return None
            # S3 reads a plus in a web address as a space, and its console writes spaces that way.
            return self.find([Replica(replicas[0].url.replace("+", "%20"), replicas[0].site)], endpoint)
        files = [file for _, file in holders]
        file = next((file for file in files if f"/resolve/{file.revision}/" in url), files[0])
        # A mirror has other revisions, and whoever names a commit must not be given the bytes of another commit.
        return replace(file, revision="")

    def listing(self, folders: Sequence[Replica]) -> LockedListing:
        return LockedListing(self, list(self._places(folders, places.HUB_COMMIT)))

    def first_from(self, start: str, key: str) -> tuple[str, LockedFile] | None:
        """The first file below the place `start` whose key is not below `key`, with its place and name joined."""
        least, later = start + key, self._sorted_places
        above = [least[: at + 1] for at in range(len(start) - 1, len(least)) if least[at] == "/"]
        found = [one for place in above for one in self._first_in(place, least[len(place) :])]
        # A later folder can come first only while it lies before the best file so far. Each is inside the last.
        at = bisect_right(later, least)
        while at < len(later) and later[at].startswith(start) and all(later[at] <= one[0] for one in found):
            found += self._first_in(later[at], "")
            at += 1
        return min(found, key=itemgetter(0), default=None)

    def _first_in(self, place: str, least: str) -> Iterator[tuple[str, LockedFile]]:
        for url, *_ in reversed(self._folders.get(place, ())):
            files, names = self._locked[url]
            if (at := bisect_left(names, least)) < len(names):
                yield place + names[at], files[names[at]]


def _query(url: str) -> str:
    """What tells apart two links with one path, after a character that no name has."""
    query = urls.public_query(url) if "?" in url and not schemes.of(url).literal else ""
    return query and f"\0{query}"


def _split(url: str) -> tuple[str, str]:
    """The folder's URL, with its slash and no query, and the file's decoded name."""
    if schemes.of(url).literal:
        folder, _, name = url.rpartition("/")
        return f"{folder}/", name
    folder, _, name = url.partition("?")[0].rpartition("/")
    inner, slash, name = unquote(name).rpartition("/")  # GCS's addresses encode the slashes of a key.
    return f"{folder}/{urls.encode(inner + slash) if slash else ''}", name
