"""Globs, over local folders and stores."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from urllib.parse import unquote

from rangefetch.corpus import locations
from rangefetch.corpus.store import Store
from rangefetch.errors import Denied, Invalid, NotFound, Unavailable
from rangefetch.urls import redact

_ENCODED = re.compile("(?:%[0-9A-Fa-f]{2})+")
_WILD = re.compile(r"[*?\[]")


def is_a_file(name: str, store: Store) -> bool:
    """Whether what looks like a pattern names a file. A web server is not asked, since many answer to anything."""
    if not locations.is_remote(name):
        return os.path.lexists(name)
    with contextlib.suppress(Denied, Invalid, NotFound):
        if "::" not in name and store.can_list(url := locations.locate(name)):
            if store.client.control.offline:
                return _is_cached(url, store)
            decode = unquote if locations.is_source(url) else str
            return decode(url) in map(decode, store.walk(url, recursive=False))
    return False


def _is_cached(url: str, store: Store) -> bool:
    try:
        return store.exists(url)
    except Unavailable:
        return False


def is_glob(location: str, marks: str, store: Store) -> bool:
    if not any(mark in location for mark in marks) or is_a_file(location, store):
        return False
    if store.can_list(location):
        return True
    if "*" in location.partition("?")[0]:
        raise Invalid(
            f"'{redact(location)}' has a '*', but web servers have no listings. "
            "Use a brace range such as {000..127}, or a list."
        )
    return False


def matches(pattern: str, store: Store) -> Iterator[str]:
    """The files that a glob names, in order. `*` stays within a folder and `**` does not."""
    if not locations.is_remote(pattern):
        yield from sorted(filter(os.path.isfile, glob.glob(_escape_folder(pattern), recursive=True)))
        return
    prefix = _WILD.split(pattern, maxsplit=1)[0]
    deep = "/" in pattern[len(prefix) :] or "**" in pattern
    decode = unquote if locations.is_source(pattern) else str
    wanted = _ENCODED.sub(lambda found: glob.escape(decode(found[0])), pattern).split("/")
    yield from (url for url in store.walk(prefix, recursive=deep) if _fits(decode(url).split("/"), wanted))


def _escape_folder(pattern: str) -> str:
    """A folder that exists is meant as it is spelled, even if it is called `run[1]`."""
    folder = os.path.dirname(pattern.partition("*")[0])
    return glob.escape(folder) + pattern[len(folder) :] if os.path.isdir(folder) else pattern


def _fits(steps: list[str], wanted: list[str]) -> bool:
    reached = {0}
    for part in wanted:
        if part == "**":
            reached = set(range(min(reached), len(steps) + 1))
        else:
            reached = {at + 1 for at in reached if at < len(steps) and fnmatchcase(steps[at], part)}
        if not reached:
            return False
    return len(steps) in reached
