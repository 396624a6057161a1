"""POST /-/versions: which versions many objects have. The body has `ask`, `urls`, and perhaps a `locked` row for each.

confirm   Have the origin confirm or replace each record that is older than `max_age`.
served    The version that readers get. One that is not the locked one is an error.
origin    The version that the origin itself has now, likewise. Nothing is cached or changed.
digests   Those that the store and the daemon's lock give for the version that readers get.
"""

import asyncio
import base64
import warnings
from dataclasses import dataclass
from typing import Annotated, Any

import msgspec
from aiohttp import content_disposition_filename, parse_content_disposition

from rangefetch import urls
from rangefetch.engine import locked
from rangefetch.engine.handle import ObjectHandle
from rangefetch.engine.reader import Reader
from rangefetch.engine.reads import Reads
from rangefetch.engine.versions import Versions
from rangefetch.errors import Error, Invalid
from rangefetch.origin.resolver import TargetResolver
from rangefetch.origin.target import Target
from rangefetch.origin.version import sample_of
from rangefetch.protocol import codes, lock, routes
from rangefetch.protocol.lock import LockedFile
from rangefetch.protocol.messages import VersionInfo, VersionQuestion
from rangefetch.ranges import PAGE
from rangefetch.server.access import Access
from rangefetch.server.call import Call
from rangefetch.shards.siblings import Siblings

_HEAD = 512


class _Questions(msgspec.Struct):
    ask: VersionQuestion
    urls: Annotated[list[str], msgspec.Meta(min_length=1, max_length=routes.MAX_VERSIONS)]
    locked: tuple[Any, ...] = ()
    max_age: float = 0.0


@dataclass
class VersionRoutes:
    _reads: Reads
    _versions: Versions
    _resolver: TargetResolver
    _access: Access
    _siblings: Siblings

    async def serve(self, call: Call) -> list[VersionInfo]:
        body = await call.parse(_Questions)
        if len(body.locked) not in (0, len(body.urls)):
            raise Invalid("the request's locked must have one row for each url")
        files, siblings = list(map(LockedFile.from_json, body.locked)), self._siblings

        async def answer(url: str, file: LockedFile | None) -> VersionInfo:
            try:
                target = self._resolver.resolve(urls.normalize(url))
                reader = call.reader(self._access.privilege(call.listener, target)).of(target)
                question = body.ask, target, reader, file, body.max_age
                return await siblings.call(siblings.place.owner(target.key), VersionRoutes.answer, *question)
            except Error as error:
                return {"error": codes.code_of(error), "message": str(error), "reason": error.reason}

        return await asyncio.gather(*(answer(url, files[at] if files else None) for at, url in enumerate(body.urls)))

    async def answer(
        self, ask: VersionQuestion, target: Target, reader: Reader, file: LockedFile | None, max_age: float
    ) -> VersionInfo:
        target = self._resolver.latest(target)
        if ask == "confirm":
            return {"confirmed": await self._versions.check_if_older(target, reader, max_age)}
        if ask == "digests":
            await self._reads.verifier.describe(handle := await self._versions.open(target, reader, 0, PAGE), reader)
            return {"digests": handle.digests, "names": _names(handle)}
        return await (self._at_origin if ask == "origin" else self._served)(target, reader, file)

    async def _served(self, target: Target, reader: Reader, file: LockedFile | None) -> VersionInfo:
        handle = await self._versions.open(target, reader, 0, PAGE)
        if file is not None and not locked.is_locked_version(file, target, handle.version):
            handle = await self._versions.await_verdict(handle, reader)  # The lock may be newer than the record.
            if not locked.is_locked_version(file, target, handle.version):
                raise self._versions.pinned.explain(handle, locked.difference(file, target, handle.version))
        name = served_file_name(dict(handle.version.metadata).get("content-disposition"))
        return {"names": _names(handle), "file_name": name} if name else {"names": _names(handle)}

    async def _at_origin(self, target: Target, reader: Reader, file: LockedFile | None) -> VersionInfo:
        result = await self._reads.probe(target.only(target.replicas[0], through_parent=True), reader)
        version = result.version
        version.sample = sample_of(result.data)
        if file is not None and not locked.is_locked_version(file, target, version):
            raise locked.difference(file, target, version)
        if not urls.can_be_locked(target.unsigned_url):
            raise Invalid(f"{target}: {lock.NO_SECRETS}")
        found = locked.file_of(target, version)
        return {"file": found.to_json(), "head": base64.b64encode(result.data[:_HEAD]).decode()}


def _names(handle: ObjectHandle) -> list[str]:
    return [handle.record.version_id, *(handle.target.key + fingerprint for fingerprint in handle.version.fingerprints)]


def served_file_name(disposition: str | None) -> str:
    """A server may choose neither a folder nor a hidden name."""
    with warnings.catch_warnings(action="ignore"):
        name = content_disposition_filename(parse_content_disposition(disposition)[1]) or ""
    return name.replace("\\", "/").rpartition("/")[2].lstrip(". ") if name.isprintable() else ""
