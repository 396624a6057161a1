"""Text lists and mixes: one entry on each line. A bad line is named by its number."""

import os
import re
from collections.abc import Callable

from rangefetch.corpus import kinds, locations
from rangefetch.corpus.shards import MAX_SHARDS
from rangefetch.errors import Invalid
from rangefetch.formats import mix
from rangefetch.parsers import braces
from rangefetch.urls import MAX_URL, redact

_HEADINGS = ("url", "urls", "uri", "path", "paths", "shard", "shards", "file", "files", "filename")
_SECOND_COLUMN = re.compile(r"\t|[\s,;][\s\"']*(https?|s3|hf)://|^[^?]*\.(npy|tar|bin|gz)[\s,;]+[^\s./]*$")
_SECOND_URL = re.compile(r"""\s["']?(https?|s3|hf)://""")
"""A query may hold a URL, but not after a space."""


def read_list(text: str, source: str, add: Callable[[str], None]) -> None:
    """Calls `add` with each location. `source` is the list's own, or empty for a stream."""
    said = list(kinds.lines(text))
    if said and said[0][1].lower() in _HEADINGS:
        del said[0]
    has_urls = any(kinds.is_url(line) for _, line in said)
    room = MAX_SHARDS
    for number, line in said:
        try:
            names = braces.expand(line, room)
            room -= len(names)
            for name in names:
                add(_entry(name, source, has_urls))
        except Invalid as error:
            raise Invalid(f"line {number}: {error}") from None


def _entry(name: str, source: str, has_urls: bool) -> str:
    if len(name) > MAX_URL:
        raise Invalid(f"it has {len(name):,} characters, over the limit of {MAX_URL:,}")
    if _SECOND_COLUMN.search(name.partition("?")[0]) or _SECOND_URL.search(name):
        raise Invalid(f"'{redact(name)}' holds more than a URL or a path. Put just one on each line.")
    if kinds.is_url(name):
        return locations.locate(name, source)
    folder = locations.folder_of(source)
    if locations.is_remote(source):
        if has_urls or name.startswith("/") or ":" in name or ".." in name.split("/"):
            raise Invalid(f"'{redact(name)}' is not a URL. Expected one like https://host/path or s3://bucket/key.")
        return locations.inside(folder, name)
    path = locations.locate(name)
    beside = os.path.join(folder, path)
    for candidate in (beside, path):
        if os.path.lexists(candidate.partition("*")[0].rpartition("/")[0] or "." if "*" in path else candidate):
            return candidate
    if has_urls or not ("/" in path or "." in path):
        raise Invalid(
            f"'{redact(name)}' is neither a URL nor a file that exists. "
            "Correct it, or start the line with # to skip it."
        )
    # A missing shard, which each command reports in its own way.
    return beside if os.path.isdir(os.path.dirname(beside) or ".") else path


def read_mix(text: str, source: str, base: str | None, tokenizer: str | None) -> list[str]:
    if base is None:
        raise Invalid(
            "it is an OLMo-core mix, whose paths are relative. "
            "Say where they start with --mix-base, such as https://olmo-data.org."
        )
    folder = locations.locate(base.strip())
    slot = None if tokenizer is None else mix.slot_value(locations.base_name(source), tokenizer.strip())
    paths: list[str] = []
    for number, line in kinds.lines(text):
        try:
            if paths or re.sub(r'[\s"]', "", line).lower() != "label,path":
                paths.append(locations.inside(folder, mix.parse_line(line, slot)))
        except Invalid as error:
            raise Invalid(f"line {number}: {error}") from None
    return paths
