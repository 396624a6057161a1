"""The hub's `tree` call under a lock, by the rule in `listings.py`. No I/O."""

import re
from typing import NamedTuple
from urllib.parse import parse_qsl, quote, unquote, urlencode

from rangefetch import urls
from rangefetch.origin.backend import ListQuery
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.stores.hub_urls import File
from rangefetch.origin.stores.trees import page_of
from rangefetch.server.listings import MAX_KEYS, locked_listing

_TREE = re.compile(r"/tree/([^/?]+)/?([^?]*)\??(.*)")


class Tree(NamedTuple):
    entries: list[dict[str, object]]
    next_query: str
    """Empty on the last page."""


def locked_tree(resolver: TargetResolver, web_prefix: str, repository: str, path: str) -> Tree | None:
    """One page of the answer to the call at `path`, if that is a tree call about a folder with locked files."""
    root = File(repository, "", "")
    if (match := _TREE.fullmatch(path.removeprefix(root.api))) is None:
        return None
    folder, query = f"{unquote(match[2]).rstrip('/')}/".lstrip("/"), dict(parse_qsl(match[3]))
    url = urls.normalize(web_prefix + str(File(repository, match[1], quote(folder))))
    if not (files := locked_listing(resolver, resolver.resolve(url).replicas)):
        return None
    deep, after = query.get("recursive", "").lower() in ("true", "1"), query.get("cursor", "")
    page = page_of(files, ListQuery("", MAX_KEYS, "" if deep else "/", after))
    parents = {item.key[: slash.end()] for item in page.objects for slash in re.finditer("/", item.key)}
    folders = sorted({*page.folders, *(name for name in parents if not after.startswith(name))})
    entries: list[dict[str, object]] = [{"type": "directory", "oid": "", "path": folder + one[:-1]} for one in folders]
    entries += [
        {"type": "file", "oid": item.validator.mark, "size": item.size, "path": folder + item.key}
        for item in page.objects
    ]
    return Tree(entries, f"?{urlencode(query | {'cursor': page.token})}" if page.token else "")
