"""Globs, over local folders and stores."""

import contextlib
import glob
import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase
from itertools import filterfalse
from urllib.parse import unquote

from rangefetch.corpus import locations
from rangefetch.corpus.store import Store
from rangefetch.errors import Denied, Invalid, NotFound
from rangefetch.leftovers import is_leftover
from rangefetch.urls import redact

_ENCODED = re.compile("(?:%[0-9A-Fa-f]{2})+")
_RANGE = re.compile(r"\{-?\d+\.\.-?\d+(\.\.-?\d+)?\}")
_WILD = re.compile(r"[*?\[]")


def has_literal_braces(name: str, store: Store) -> bool:
    """Whether the braces are part of a file's name. In a URL a range never is, so a range costs no request."""
    return "{" in name and not (locations.is_remote(name) and _RANGE.search(name)) and _is_a_file(name, store)


def _is_a_file(name: str, store: Store) -> bool:
    """Whether what looks like a pattern names a file. A web server is not asked, since many answer to anything."""
    if not locations.is_remote(name):
        return os.path.lexists(name)
    with contextlib.suppress(Denied, Invalid, NotFound):
        return "::" not in name and store.can_list(url := locations.locate(name)) and store.is_listed(url)
    return False


def is_glob(location: str, marks: str, store: Store) -> bool:
    if not any(mark in location for mark in marks) or _is_a_file(location, store):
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
    """The files that a glob names, in order. `*` stays within a folder and `**` does not.

    A wildcard matches a leftover only in a step that begins as leftovers do, such as `.*`.
    """
    spelled = [part for part in pattern.split("/") if part.startswith((".", "_")) or not _WILD.search(part)]
    for file in _all_matches(pattern, store):
        steps = (step for step in file.split("/") if not any(fnmatchcase(step, part) for part in spelled))
        if is_leftover("/".join(steps)):
            store.left_out[file] = None
        else:
            yield file


def _all_matches(pattern: str, store: Store) -> Iterator[str]:
    if not locations.is_remote(pattern):  # A link that leads nowhere is a missing shard, which is reported later.
        return filterfalse(os.path.isdir, sorted(glob.glob(_escape_folder(pattern), recursive=True)))
    prefix = _WILD.split(pattern, maxsplit=1)[0]
    deep = "/" in pattern[len(prefix) :] or "**" in pattern
    decode = unquote if locations.is_source(pattern) else str
    wanted = _ENCODED.sub(lambda found: glob.escape(decode(found[0])), pattern).split("/")
    return (url for url in store.walk(prefix, deep) if _fits(decode(url).split("/"), wanted))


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
