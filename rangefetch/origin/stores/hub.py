"""The Hugging Face hub: `hf://` URLs, the `resolve` URLs that they stand for, and the calls about a repository.

The hub rations its requests, and the CDN that it redirects to does not. A request goes without the token first, since
only that shows a file to be public. The token follows if the repository refuses, or the anonymous quota is spent.
"""

import contextlib
import json
import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple
from urllib.parse import quote, unquote

from cachetools import LRUCache

from rangefetch.digests import Digest
from rangefetch.errors import Denied, NotFound
from rangefetch.origin.backend import ListedObject, ListPage, ListQuery, Reply, Request, receive_all
from rangefetch.origin.faults import AT_ONCE, LONG, Fault
from rangefetch.origin.http.backend import BackendSetup, HttpBackend
from rangefetch.origin.http.cookies import Cookies
from rangefetch.origin.http.redirects import Followed, Label, Prepared, lacks_login
from rangefetch.origin.login import Login
from rangefetch.origin.stores import hub_urls, trees
from rangefetch.origin.stores.buckets import iso_time
from rangefetch.origin.target import Replica
from rangefetch.origin.version import Validator, Version
from rangefetch.sources import web_base
from rangefetch.tasks import on_thread

_NEXT = re.compile(r'<[^>?]*(\?[^>]*)>\s*;\s*rel="?next"?')
_HIDDEN = re.compile(rb'"\*{32,}"')  # A gated repository is listed to anybody, with asterisks for its files' hashes.
_FROM_A_READABLE_REPOSITORY = ("EntryNotFound", "RevisionNotFound")
_ADVICE = "A gated or private repository needs the daemon to have HF_TOKEN, and over TCP also --allow"
_MAX_ANSWER = 64 * 1024 * 1024
_MOST_REPOSITORIES = 10_000
_LISTING_KEPT = 30.0


class Answer(NamedTuple):
    """To a call of the hub's API."""

    body: bytes
    next_query: str
    """That of the next page, with its question mark."""


class HubBackend(HttpBackend):
    rations_redirects = True
    most_redirects = 131_072

    def __init__(self, setup: BackendSetup) -> None:
        super().__init__(setup)
        self.web_prefix = web_base(setup.environ.get("HF_ENDPOINT") or "https://huggingface.co") + "/"
        self._token = Login[str](partial(on_thread, self._renew_token), self._clock)
        self._token.latest = _stored_token(setup.environ)
        self._listings = trees.TreeListings(self._clock, _LISTING_KEPT)
        self._closed = LRUCache[str, bool](_MOST_REPOSITORIES)
        """The repositories that have needed the token."""
        self._commits = LRUCache[tuple[str, str], tuple[str, float]](_MOST_REPOSITORIES)
        """By repository and revision: its commit, and when the hub said so."""
        self._anonymous_from: dict[str, float] = {}
        """By quota, when it is no longer spent."""

    @property
    def has_token(self) -> bool:
        return bool(self._token.latest)

    async def token(self) -> str:
        """Read anew each time, because `hf auth login` and the hub's client rewrite its file."""
        with contextlib.suppress(Fault):
            await self._token.get()
        return self._token.latest or ""

    def _renew_token(self) -> tuple[str, float]:
        """The hub's client renews a login that expires, if it is installed. The last token stays if none is found."""
        try:
            from huggingface_hub import get_token
        except ImportError:
            return _stored_token(self._environ) or self._token.latest or "", 0.0
        try:
            token = get_token()
        except Exception as error:
            raise Fault("credentials", f"cannot get the hub's token ({type(error).__name__})") from None
        return (token or "").removeprefix("\ufeff") or self._token.latest or "", 0.0

    def expand(self, url: str) -> str:
        return self.web_prefix + hub_urls.resolve_path(url) if url.startswith("hf://") else url

    def _file(self, url: str) -> hub_urls.File | None:
        return hub_urls.file_of(url.removeprefix(self.web_prefix))

    def can_list(self, url: str) -> bool:
        return self._file(url) is not None

    def is_store(self, url: str) -> bool:
        return self._file(url) is not None

    def quota(self, replica: Replica) -> str:
        if replica.url.startswith(f"{self.web_prefix}api/") or replica.url.endswith("/"):
            return "api"
        known = self._redirects.get(replica)
        return "cdn" if known and known.location and not known.location.startswith(self.web_prefix) else "resolve"

    def confirmed_ago(self, replica: Replica, version: Version) -> float:
        if (file := self._file(replica.url)) is None:
            return math.inf
        if hub_urls.is_commit(file.revision):
            return 0.0
        commit, seen_at = self._commits.get((file.repository, file.revision), (None, 0.0))
        return self._clock.elapsed() - seen_at if commit == version.commit else math.inf

    def label(self, headers: Mapping[str, str], earlier: Label) -> Label:
        identity, commit = headers.get("X-Linked-ETag", ""), headers.get("X-Repo-Commit", "")
        commit = earlier.commit or (commit if hub_urls.is_commit(commit) else "")
        return Label(earlier.identity or identity, commit, earlier.digest or _digest(identity, headers))

    def at_revision(self, replica: Replica, revision: str) -> Replica:
        if (file := self._file(replica.url)) is None or not hub_urls.is_commit(revision):
            return replica
        return replace(replica, url=self.web_prefix + str(file._replace(revision=revision)), revision=revision)

    async def read(self, request: Request) -> Reply:
        if (file := self._file(request.replica.url)) and (not file.path or file.path.endswith("/")):
            if not file.path:  # Whoever names a repository should hear if it is closed or misspelt.
                await self.call(
                    replace(request, replica=replace(request.replica, url=self.web_prefix + file.api), span=None)
                )
            raise Fault("not_found", "it is a folder", AT_ONCE, NotFound, store_code="EntryNotFound")
        return await super().read(request)

    async def _follow(
        self, request: Request, url: str = "", cookies: Cookies | None = None, query: str = "", resolving: bool = False
    ) -> Followed:
        prepared, began = await self.prepare(request, query), self._clock.elapsed()
        if url and not url.startswith(self.web_prefix):
            return await self._follower.send(request, prepared, url, cookies, resolving)
        followed = await self._ask(request, prepared, url, cookies, resolving)
        if not url and followed.label.commit and (file := self._file(request.replica.url)):
            self._commits[file.repository, file.revision] = followed.label.commit, began
        return followed

    async def _ask(
        self,
        request: Request,
        prepared: Prepared,
        url: str = "",
        cookies: Cookies | None = None,
        resolving: bool = False,
    ) -> Followed:
        """Without the token, and then with it where that is allowed and may help."""

        async def send(token: str) -> Followed:
            return await self._follower.send(request, _with_token(prepared, token), url, cookies, resolving)

        privileged, for_quota = request.demand.privileged, request.demand.privileged or request.demand.may_use_quota
        if not for_quota or not lacks_login(prepared.url, prepared.headers):
            return await send("")
        repository = hub_urls.repository_of(prepared.url.removeprefix(self.web_prefix))
        quota = "api" if prepared.url.startswith(f"{self.web_prefix}api/") else "resolve"
        if repository in self._closed:
            return await send(await self.token() if privileged else "")
        if self._clock.now() < self._anonymous_from.get(quota, 0.0):
            with _unless_denied():
                return await send(await self.token())
        try:
            return await send("")
        except Fault as fault:
            refused = fault.believed_after == AT_ONCE and fault.error in (Denied, NotFound)
            refused = refused and fault.store_code not in _FROM_A_READABLE_REPOSITORY
            if not ((refused and privileged) or fault.reason == "throttled") or not (token := await self.token()):
                raise
            if not refused:
                self._anonymous_from[quota] = self._clock.now() + fault.pause
                with _unless_denied():
                    return await send(token)
                self._anonymous_from.pop(quota, None)
                raise
        followed = await send(token)
        self._closed[repository] = True
        return followed

    async def call(self, request: Request, body: bytes | None = None, content_type: str = "") -> Answer:
        """One try at a call of the API, whose URL is the replica's. With a body, it is a POST."""
        prepared = await self.prepare(request, "")
        if body is not None:
            prepared = prepared._replace(body=body, headers=prepared.headers | {"Content-Type": content_type})
        answer = await _answer_in(await self._ask(request, prepared))
        repository = hub_urls.repository_of(prepared.url.removeprefix(self.web_prefix))
        may_show_more = request.demand.privileged and repository not in self._closed and _HIDDEN.search(answer.body)
        if may_show_more and lacks_login(prepared.url, prepared.headers) and (token := await self.token()):
            with _unless_denied():
                answer = await _answer_in(await self._ask(request, _with_token(prepared, token)))
                self._closed[repository] = True
        return answer

    async def list(self, request: Request, query: ListQuery) -> ListPage | None:
        file = self._file(request.replica.url)
        assert file is not None
        folder, deep = unquote(file.path), trees.is_deep(query)
        steps = (file.api, "tree", file.revision, quote(folder.rstrip("/"), safe=""))
        url = self.web_prefix + "/".join(filter(None, steps))

        async def page(parameters: str, earlier: frozenset[str], request: Request) -> trees.Found:
            try:
                answer = await self.call(replace(request, replica=replace(request.replica, url=url + parameters)))
            except Fault as fault:
                if fault.store_code == "EntryNotFound":
                    return (), ()
                raise
            if answer.next_query in (seen := earlier | {parameters}):
                raise Fault("bad_status", "the hub's listing repeats its pages", AT_ONCE)
            more = [partial(page, answer.next_query, seen)] if answer.next_query else []
            return _entries(answer.body, folder, deep), more

        return await self._listings.page(
            request, query, partial(page, f"?recursive={str(deep).lower()}", frozenset()), ""
        )

    async def close(self) -> None:
        self._token.close()


def _with_token(prepared: Prepared, token: str) -> Prepared:
    headers = prepared.headers | ({"Authorization": f"Bearer {token}"} if token else {})
    return prepared._replace(headers=headers, private=prepared.private or bool(token), advice={"": _ADVICE})


async def _answer_in(followed: Followed) -> Answer:
    with contextlib.closing(followed.response) as response:
        received = await receive_all(response, _MAX_ANSWER)
    try:
        json.loads(b"0" if received in (b"", b"OK") else received)
    except (ValueError, RecursionError):
        raise _malformed(received) from None
    following = _NEXT.search(response.headers.get("Link", ""))
    return Answer(received, following[1] if following else "")


@contextlib.contextmanager
def _unless_denied() -> Iterator[None]:
    """A token that has expired must not fail the read of a public file."""
    try:
        yield
    except Fault as fault:
        if fault.error is not Denied:
            raise


def _digest(identity: str, headers: Mapping[str, str]) -> Digest | None:
    """A repository names a large file by its SHA-256, and a small one as Git does. A bucket's names are Xet's own."""
    name = Validator.of({}, identity).identity
    if "X-Repo-Commit" not in headers or not re.fullmatch("[0-9a-f]+", name):
        return None
    algorithm = {64: "sha256"} if "X-Linked-Size" in headers else {40: "git-sha1"}
    return (algorithm[len(name)], name) if len(name) in algorithm else None


def _entries(body: bytes, folder: str, deep: bool) -> list[ListedObject]:
    found = []
    try:
        for item in json.loads(body):
            if not item["path"].startswith(folder):  # A bucket lists by prefix.
                continue
            key = item["path"][len(folder) :]
            if item["type"] == "file":
                identity = (item.get("lfs") or item).get("oid") or item.get("xetHash", "")
                identity = identity.strip("*")
                found.append(
                    ListedObject(key, int(item["size"]), iso_time(item.get("mtime")), Validator.of({}, identity))
                )
            elif not deep:
                found.append(trees.folder_entry(key))
    except (ValueError, LookupError, TypeError, AttributeError):
        raise _malformed(body) from None
    return found


def _malformed(body: bytes) -> Fault:
    return Fault("malformed", f"200 with {len(body)} bytes that are not an answer of the hub's API", LONG)


def _stored_token(environ: Mapping[str, str]) -> str:
    """The user's token, from where the hub's own tools keep it."""
    token = environ.get("HF_TOKEN") or environ.get("HUGGING_FACE_HUB_TOKEN") or ""
    if not token:
        home = environ.get("HF_HOME") or f"{environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            token = Path(environ.get("HF_TOKEN_PATH") or f"{home}/token").expanduser().read_text("utf-8-sig")
    return token.strip()
