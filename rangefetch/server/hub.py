"""The Hugging Face hub's own routes, for programs that take HF_ENDPOINT. Files are cached, and calls passed on.

A reader is privileged where the settings say so, and also if it sends the very token that the daemon has.
"""

import contextlib
import hashlib
import hmac
import json
from collections.abc import Hashable
from dataclasses import dataclass
from functools import partial
from urllib.parse import quote, unquote

from aiohttp import web
from cachetools import TTLCache

from rangefetch import urls
from rangefetch.clock import Clock
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.engine.reads import Reads
from rangefetch.engine.versions import Versions
from rangefetch.errors import Denied, NotFound, ObjectChanged
from rangefetch.forbidden import Forbidden
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.stores import hub_urls
from rangefetch.origin.stores.hub import Answer, HubBackend
from rangefetch.origin.stores.hub_urls import File
from rangefetch.origin.target import Replica, Target
from rangefetch.protocol import routes
from rangefetch.ranges import PAGE
from rangefetch.server.access import Access
from rangefetch.server.call import Call
from rangefetch.server.data import ObjectRoutes, matches
from rangefetch.server.hub_trees import locked_tree
from rangefetch.server.replies import Refusal
from rangefetch.shards.siblings import Siblings
from rangefetch.sources import Site

_ANSWER_KEPT = 30.0  # Every rank and every worker of a run makes the same calls.
_MOST_KEPT = 32 * 1024 * 1024
_MAX_BODY = 1024 * 1024


@dataclass(eq=False)
class HubRoutes:
    _hub: HubBackend
    _reads: Reads
    _versions: Versions
    _siblings: Siblings
    _objects: ObjectRoutes
    _resolver: TargetResolver
    _access: Access
    _clock: Clock
    _revalidate: float

    def __post_init__(self) -> None:
        self._answers: TTLCache[Hashable, Answer] = TTLCache(
            _MOST_KEPT, min(self._revalidate, _ANSWER_KEPT), self._clock.elapsed, lambda answer: len(answer.body) + PAGE
        )

    def forget_answers(self) -> None:
        self._answers.clear()

    async def serve(self, call: Call) -> web.StreamResponse:
        path, method = call.path.removeprefix(f"{routes.HUB}/"), call.request.method
        if method in ("GET", "HEAD") and (file := hub_urls.file_of(path)):
            if urls.climbs(str(file)):
                raise Forbidden(f"'..' may not climb out of the repository {urls.redact(file.repository)}", "source")
            return await self._serve_file(call, file._replace(path=quote(unquote(file.path))))
        if repository := hub_urls.called_repository(path, method):
            return await self._serve_call(call, path, repository)
        raise Refusal(
            "of the hub's calls, rangefetch serves only those that read one repository. For uploads and searches, "
            f"use HfApi(endpoint='{urls.origin_of(self._hub.web_prefix)}').",
            501,
        )

    def _target(self, file: File) -> Target:
        return self._resolver.resolve(urls.normalize(self._hub.web_prefix + str(file)))

    async def _reader(self, call: Call, file: File) -> Reader:
        """Clients read at a commit, so what the settings allow on the main branch is allowed at every revision."""
        try:
            allowed = self._access.privilege(call.listener, self._target(file))
        except Denied:
            allowed = self._access.privilege(call.listener, self._target(file.on_main()))
        return call.reader(allowed or await self._has_our_token(call))

    async def _has_our_token(self, call: Call) -> bool:
        if not (given := call.request.headers.get("Authorization", "")) or not (token := await self._hub.token()):
            return False
        return hmac.compare_digest(given.encode(errors="replace"), f"Bearer {token}".encode(errors="replace"))

    async def _serve_file(self, call: Call, file: File) -> web.StreamResponse:
        reader, target, commit = await self._reader(call, file), self._target(file), file.revision
        if hub_urls.is_commit(commit):
            with contextlib.suppress(ObjectChanged, NotFound):
                if handle := await self._cached_on_main(file, reader, call.request.headers.get("If-Match")):
                    return await self._objects.reply(call, handle, reader, _label(call, file, commit, handle))
        elif commit and not (await self._versions.open(target, reader, 0, PAGE)).version.commit:
            commit = await self._commit_of(file, reader)  # An earlier release kept none.
        return await self._objects.serve(
            call,
            target,
            reader,
            lambda found: self._objects.reply(call, found, reader, _label(call, file, commit, found)),
        )

    async def _cached_on_main(self, file: File, reader: Reader, condition: str | None) -> ObjectHandle | None:
        """The file as a prefetch of the main branch has cached it, if it is the same at this commit."""
        own, main = self._target(file), self._target(file.on_main())
        if (handle := await self._versions.stored(main)) is None:
            return None
        if reader.run or (handle.version.private and not reader.privileged):
            version = await self._versions.version_of(main, reader)
            handle = await self._versions.stored(main)
            if handle is None or not handle.is_same(version):  # A run keeps to a version that has been replaced.
                handle = await self._versions.open(main, reader, 0, PAGE)
        if not (
            matches(condition, handle.record.version_id)
            if condition
            else await self._versions.cached_size(main.key) >= await self._versions.cached_size(own.key)
        ):
            return None
        if handle.version.commit == file.revision:
            return handle
        identity = (await self._versions.version_of(own, reader)).validator.identity
        return handle if identity and identity == handle.version.validator.identity else None

    async def _commit_of(self, file: File, reader: Reader) -> str:
        answer = await self._answer(f"{file.api}/revision/{file.revision}", reader)
        with contextlib.suppress(ValueError, LookupError, TypeError):
            return str(json.loads(answer.body)["sha"])
        return ""

    async def _serve_call(self, call: Call, path: str, repository: str) -> web.StreamResponse:
        try:
            reader = await self._reader(call, File(repository, "main", "").on_main())
        except Denied:  # A part of it may be allowed. What anybody can learn of the rest is no secret.
            self._access.require_some_of(call.listener, self._resolver.resolve(f"{self._hub.web_prefix}{repository}/"))
            reader = call.reader(await self._has_our_token(call))
        name = hashlib.sha256(repository.encode(errors="replace")).hexdigest()
        self._siblings.require(name)  # That shard keeps the repository's answers.
        of_a_run = call.listener.run and call.listener.run.listings is not None  # Such a lock has only what was read.
        if not of_a_run and (tree := locked_tree(self._resolver, self._hub.web_prefix, repository, path)):
            if not reader.privileged:  # The lock may name the files of a private repository.
                await self._answer(f"{File(repository, '', '').api}/tree/main", reader)
            answer = Answer(json.dumps(tree.entries).encode(), tree.next_query)
        else:
            body = await call.body(_MAX_BODY) if call.request.method == "POST" else None
            answer = await self._answer(path, reader, body, call.request.headers.get("Content-Type", ""))
        following = f'<{_base(call)}/{path.partition("?")[0]}{answer.next_query}>; rel="next"'
        return web.Response(
            body=answer.body, content_type="application/json", headers={"Link": following} if answer.next_query else {}
        )

    async def _answer(self, path: str, reader: Reader, body: bytes | None = None, content_type: str = "") -> Answer:
        name = path, body and hashlib.sha256(body).digest(), reader.privileged, reader.run and reader.run.began
        if (answer := self._answers.get(name)) is None:
            replica = Replica(urls.normalize(self._hub.web_prefix + path), Site())
            once = partial(self._hub.call, body=body, content_type=content_type)
            answer = await self._reads.start_call(replica, reader, once, name).outcome(reader, urls.redact(replica.url))
            with contextlib.suppress(ValueError):  # It is too large to keep.
                self._answers[name] = answer
        return answer


def _base(call: Call) -> str:
    return f"{'https' if call.listener.secure else 'http'}://{call.request.host}{call.secret_step}{routes.HUB}"


def _label(call: Call, file: File, commit: str, handle: ObjectHandle) -> dict[str, str]:
    """The headers by which the hub's client names and checks its own copy."""
    validator = handle.version.validator
    name = validator.identity or validator.etag
    headers = {
        "X-Linked-ETag": f'"{name if name.isalnum() else handle.record.version_id}"',
        "X-Linked-Size": str(handle.record.size),
    }
    if hub_urls.is_commit(commit := commit if hub_urls.is_commit(file.revision) else handle.version.commit or commit):
        headers["X-Repo-Commit"] = commit
        if call.request.method == "HEAD":  # The download that follows must be of this version, should the branch move.
            headers["Location"] = f"{_base(call)}/{file._replace(revision=commit)}"
    return headers
