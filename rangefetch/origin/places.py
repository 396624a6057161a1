"""Where a URL leads, however it is spelled. A lock is enforced by place. Cache keys never use places. No I/O.

A place is HOST/PATH, decoded, with no scheme, userinfo or query. Two URLs that have a place in common are very likely
one file, which is enough here: the worst outcome of a wrong match is an error that names both versions.
"""

import posixpath
import re
from urllib.parse import unquote

from rangefetch import urls
from rangefetch.origin.target import Replica

_USUAL_ENDPOINTS = {"s3": "https://s3.amazonaws.com", "gs": "https://storage.googleapis.com"}
_RESPELLINGS = [
    (re.compile(pattern), usual)
    for pattern, usual in (
        (r"^([^/:]*[^/:.])(\.|\.?:80|\.?:443)/", r"\1/"),
        (r"^([^/]+)\.(s3([.-][a-z0-9-]+){0,3}\.amazonaws\.com(\.cn)?|storage\.googleapis\.com)/", r"\2/\1/"),
        (r"^s3([.-][a-z0-9-]+){0,3}\.amazonaws\.com(\.cn)?/", "s3.amazonaws.com/"),
        (r"^([^/]+)/(download/)?storage/v1/b/([^/]+)/o/", r"\1/\3/"),
        (r"^(storage\.cloud\.google|www\.googleapis)\.com/", "storage.googleapis.com/"),
        (r"^([a-z0-9]+)\.dfs\.core\.", r"\1.blob.core."),
        (r"^(hf|www\.huggingface)\.co/", "huggingface.co/"),
    )
]
"""Each turns other addresses of a server or a store into its usual address. They apply in order."""
HUB_REVISION = re.compile(r"/resolve/[^/]+/")
HUB_COMMIT = re.compile(r"/resolve/(?:[0-9a-f]{40}|[0-9a-f]{64})/")


def of_folder(folder: Replica, endpoint: str, revision: re.Pattern[str]) -> list[str]:
    """The places of a URL that ends with a slash, the most exact first. `endpoint` is as in `Backend.endpoint`.

    If the URL has a `revision` of a hub repository, the last place stands for all revisions.
    """
    scheme, _, rest = folder.url.partition("://")
    if folder.site.root:
        return [f"{folder.site.root.rstrip('/')}/{rest.partition('/')[2]}"]
    if scheme in urls.WEB:
        address = urls.origin_of(folder.url).partition("://")[2] + urls.split(folder.url)[2]
        exact = unquote(address)
        found = [exact, f"{posixpath.normpath(exact)}/", unquote(revision.sub("/resolve/*/", address, 1))]
    else:  # A key is literal, so dots and double slashes are parts of its name.
        bucket, _, key = rest.partition("/")
        bucket, _, account = bucket.partition("@")
        server = endpoint or _USUAL_ENDPOINTS.get(scheme, "")
        server = account or server.partition("://")[2].rpartition("@")[2]
        found = [f"{server}/{bucket}/{key}", f"{bucket}.{server}/{key}"]
    return list(dict.fromkeys(map(_respelled, dict.fromkeys(found))))


def _respelled(place: str) -> str:
    for pattern, usual in _RESPELLINGS:
        if match := pattern.match(place):
            place = match.expand(usual) + place[match.end() :]
    return place
