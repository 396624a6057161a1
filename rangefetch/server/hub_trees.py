"""The hub's `tree` call under a lock, by the rule in `listings.py`. No I/O."""

import re
from urllib.parse import parse_qs, quote, unquote

from rangefetch import urls
from rangefetch.origin.backend import ListQuery
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.stores.hub_urls import File
from rangefetch.origin.stores.trees import page_of
from rangefetch.server.listings import locked_listing

_TREE = re.compile(r"/tree/([^/?]+)/?([^?]*)\??(.*)")


def locked_tree(resolver: TargetResolver, web_prefix: str, repository: str, path: str) -> list[dict[str, object]]:
    """The whole answer to the call at `path`. Empty unless that is a tree call about a folder with locked files."""
    root = File(repository, "", "")
    if (match := _TREE.fullmatch(path.removeprefix(root.api))) is None:
        return []
    folder = f"{unquote(match[2]).rstrip('/')}/".lstrip("/")
    url = urls.normalize(web_prefix + str(File(repository, match[1], quote(folder))))
    files = locked_listing(resolver, resolver.resolve(url).replicas)
    deep = parse_qs(match[3].lower()).get("recursive") in (["true"], ["1"])
    page = page_of(files, ListQuery("", len(files), "" if deep else "/"))
    parents = {item.key[: slash.end()] for item in page.objects for slash in re.finditer("/", item.key)}
    entries: list[dict[str, object]] = [
        {"type": "directory", "oid": "", "path": folder + name[:-1]} for name in sorted({*page.folders, *parents})
    ]
    return entries + [
        {"type": "file", "oid": item.validator.mark, "size": item.size, "path": folder + item.key}
        for item in page.objects
    ]
