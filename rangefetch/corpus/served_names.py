"""Names for download links, whose paths do not name their files. `get` and `mount` ask the server for those."""

import posixpath
from collections import Counter
from dataclasses import replace
from functools import cache

import xxhash

from rangefetch import urls
from rangefetch.client.control import error_in
from rangefetch.corpus import locations, locks
from rangefetch.corpus.meter import SilentMeter
from rangefetch.corpus.shards import Corpus, Shard
from rangefetch.corpus.store import Store
from rangefetch.errors import Error

_TRIED = 16  # If a server names none of so many files, it is not asked about the others.


def with_served_names(corpus: Corpus, store: Store) -> tuple[Corpus, dict[str, Error]]:
    """Also returns, by location, why a link could not be asked for its name."""
    shards, indexes = corpus.shards, {index.location for index in corpus.indexes}
    with_query = Counter(shard.name for shard in shards if "?" in shard.location)
    is_web = cache(lambda scheme: not store.can_list(f"{scheme}://"))

    def is_link(shard: Shard) -> bool:
        """A file that an index lists must keep the name that the index has for it."""
        if shard.given_name or shard.source in indexes or not locations.is_encoded(shard.location):
            return False
        is_nameless = with_query[shard.name] > 1 or locations.names_no_file(shard.location)
        return is_nameless and is_web(shard.location.partition("://")[0])

    if not (links := {shard.location: shard.name for shard in shards if is_link(shard)}):
        return corpus, {}
    by_server: dict[str, list[str]] = {}
    for link in links:
        by_server.setdefault(urls.origin_of(link), []).append(link)
    failed: dict[str, Error] = {}
    for own in by_server.values():
        for asked in own[:_TRIED], own[_TRIED:]:
            answers = dict(zip(asked, locks.ask(store, "served", asked, SilentMeter()), strict=True))
            failed |= {link: error for link, answer in answers.items() if (error := error_in(answer))}
            links |= (told := {link: answer["file_name"] for link, answer in answers.items() if "file_name" in answer})
            if not told and failed.keys().isdisjoint(asked):
                break
    uses = Counter(links.get(shard.location, shard.name) for shard in shards)
    names = {link: name if name and uses[name] == 1 else _told_apart(name, link) for link, name in links.items()}
    shards = tuple(replace(shard, name=names[shard.location]) if shard.location in names else shard for shard in shards)
    return replace(corpus, shards=shards), failed


def _told_apart(name: str, link: str) -> str:
    """The same in every list that has the link."""
    folder, base = posixpath.split(name)
    stem, dot, extension = base.partition(".")
    return posixpath.join(folder, f"{stem or 'file'}-{xxhash.xxh3_64_hexdigest(link.encode())[:10]}{dot}{extension}")
