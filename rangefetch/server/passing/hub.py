"""The Hugging Face hub's requests. Its clients send their own token."""

import json
import re
from collections.abc import Iterator
from urllib.parse import quote

from rangefetch import urls
from rangefetch.origin.stores import hub_urls
from rangefetch.origin.stores.hub_urls import File
from rangefetch.protocol import routes
from rangefetch.server.call import Call
from rangefetch.server.passing.passage import READS, Passage, as_sent

_COMMIT = re.compile(r"api/(?:models/)?(.+?)/commit/([^/?]+)(?:\?.*)?")
_PATH = re.compile(rb'"path":\s*("(?:[^"\\]|\\.)*")')


def file_read(call: Call) -> File | None:
    """The file on the main branch, or the repository's root, if the daemon could answer the request itself."""
    path, method = call.path.removeprefix(f"{routes.HUB}/"), call.request.method
    if method in READS and (file := hub_urls.file_of(path)):
        return file.on_main()
    repository = hub_urls.called_repository(path, method)
    return File(repository, "", "").on_main() if repository else None


async def passage(call: Call, web_prefix: str, run_address: str) -> Passage:
    path = call.path.removeprefix(f"{routes.HUB}/")
    commit = _COMMIT.fullmatch(path) if call.request.method == "POST" else None

    def written(request: bytes, _: bytes) -> Iterator[str]:
        assert commit is not None
        for name in _PATH.findall(request):
            file = File(commit[1], commit[2], quote(json.loads(name), errors="replace"))
            yield urls.to_route(web_prefix + str(file))

    # The client refuses a repository's URL in an answer unless that begins with its own endpoint.
    edits = bool(commit) or path.startswith("api/repos/")
    sent, addresses = as_sent(call.request, web_prefix + path), (web_prefix.rstrip("/"), run_address)
    return Passage(
        sent,
        urls.redact(sent.url),
        written if commit else None,
        keeps_request=bool(commit),
        keeps_reply=edits,
        addresses=addresses,
        edits_reply=edits,
    )
