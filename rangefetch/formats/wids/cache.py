"""The copies in wids' own cache. wids trusts any file that is there, so a bad one stays for good."""

import collections
import contextlib
import dataclasses
import os
import re
from collections.abc import Callable
from typing import Any
from urllib.parse import unquote

from rangefetch import urls
from rangefetch.check.file import CheckedFile, Context, Damaged
from rangefetch.check.findings import Severity, cause
from rangefetch.corpus import Corpus, Shard, destination, locations
from rangefetch.corpus.download import replace_copy
from rangefetch.corpus.meter import SilentMeter
from rangefetch.errors import Error, Invalid
from rangefetch.formats.wids.index import WidsShard

_THROUGH_DAEMON = re.compile(r"https?://[^/]+(/.+)")
_CRASH = "wids never fetches it again, and fails with 'list index out of range' or returns bad samples."


class WidsCache:
    def __init__(self, corpus: Corpus, context: Context, check_tar: Callable[[CheckedFile, Any], None]) -> None:
        self._check_tar = check_tar
        self._context = dataclasses.replace(context, meter=SilentMeter())
        self._folder = context.options.loader_cache or os.environ.get("WIDS_CACHE") or "/tmp/_wids_cache"
        self._copies: dict[str, list[str]] = collections.defaultdict(list)
        shards = [shard for shard in corpus.shards if isinstance(shard.facts, WidsShard)]
        if not shards:
            if context.options.loader_cache or context.options.repair:
                raise Invalid("wids' cache can only be compared with a wids index, and the corpus has none")
            return
        try:
            names = sorted(os.listdir(self._folder))
        except OSError as error:
            if context.options.loader_cache:
                raise Invalid(f"cannot list {locations.show(self._folder)}: {error.strerror}") from None
            return
        # With `cache_dir=`, wids keeps only the last step of a URL. Such a name could be anyone's file, so it
        # counts only in a folder that the user named, and only if one shard has it.
        bases = collections.Counter(locations.base_name(shard.location) for shard in shards)
        known = {locations.identity(shard.location): shard for shard in shards}
        by_base = {
            base: shard
            for shard in shards
            if context.options.loader_cache and bases[base := locations.base_name(shard.location)] == 1
        }
        for name in names:
            owner = by_base.get(name) or next((known[one] for one in _spellings(name) if one in known), None)
            if owner is not None:
                self._copies[owner.location].append(name)

    def check(self, origin: CheckedFile) -> None:
        """Adds what is wrong with the shard's copies to its findings."""
        sound = not origin.failed
        for name in self._copies.get(origin.shard.location, ()):
            path = os.path.join(self._folder, name)
            difference = self._difference(path, origin.shard, origin.size if sound else None)
            if difference is None:
                continue
            severity, advice = Severity.ERROR, f"{_CRASH} Run again with --repair, or delete the copy."
            if not sound:
                advice = f"{_CRASH} Mend the shard itself first, and then run again with --repair."
            elif self._context.options.repair:
                try:
                    self._replace(origin.shard, name)
                    severity, advice = Severity.REPAIRED, "It was replaced with a verified copy."
                except OSError as error:
                    advice = f"It could not be replaced: {error.strerror or error}. Delete the copy."
            # The name is the whole URL, which may hold secrets.
            shown = name if name == urls.redact(name) and not re.search("%3F|%40", name) else "..."
            place = f"its copy in wids' cache, {os.path.join(self._folder, shown)}"
            origin.report(severity, "wids-cache", place, *difference, advice)

    def _difference(self, path: str, shard: Shard, size: int | None) -> tuple[str, str] | None:
        """What was expected and what was found, if the copy is not the shard."""
        size = shard.sizes[0] if shard.sizes else size
        try:
            copy = CheckedFile(dataclasses.replace(shard, location=path), self._context.store.size(path), self._context)
            if size is not None and copy.size != size:
                return f"{size:,} bytes", f"{copy.size:,}"
            if copy.digests:
                wrong = copy.wrong_digest()
                return None if wrong is None else (f"the {wrong.algorithm} digest {wrong.expected}", wrong.found)
            self._check_tar(copy, shard.facts)
        except Damaged as damage:
            copy.error(*damage.args)
        except Error as error:
            return "a readable file", cause(error, path)
        errors = (finding for finding in copy.findings if finding.severity is Severity.ERROR)
        return next(((finding.expected, finding.found) for finding in errors), None)

    def _replace(self, shard: Shard, name: str) -> None:
        lock = os.path.join(self._folder, name + ".lock")  # The lock that wids holds while it downloads.
        descriptor = os.open(lock, os.O_WRONLY | os.O_CREAT | os.O_NOFOLLOW | os.O_NONBLOCK, 0o666)
        try:
            destination.lock(descriptor)
            replace_copy(shard, self._context.store, self._folder, name)
        finally:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(lock)
            os.close(descriptor)


def _spellings(name: str) -> list[str]:
    """What a name may stand for: wids escapes the URL that it was given, which may be the daemon's."""
    url, found = unquote(name), []
    with contextlib.suppress(Invalid):
        if "/" in url:
            found.append(locations.identity(locations.locate(url)))
        if route := _THROUGH_DAEMON.fullmatch(url):
            found.append(urls.from_route(route[1]))
    return found
