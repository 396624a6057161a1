"""What the cloud stores have in common: buckets of stored bytes, and listings that come in pages."""

import contextlib
import io
import math
from abc import abstractmethod
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import NamedTuple
from urllib.parse import quote
from xml.etree import ElementTree

from rangefetch.clock import Clock
from rangefetch.errors import NotFound
from rangefetch.origin.backend import ListPage, ListQuery, Reply, Request, receive_all
from rangefetch.origin.faults import AT_ONCE, LONG, Fault
from rangefetch.origin.http.backend import HttpBackend
from rangefetch.origin.http.redirects import Prepared
from rangefetch.origin.login import Login
from rangefetch.sources import Site
from rangefetch.tasks import on_thread

_MAX_LISTING = 16 * 1024 * 1024
_ANONYMOUS = "The request was anonymous, since "

Fetch = Callable[[Mapping[str, str]], Awaitable[bytes]]
"""Gives the body of the reply to a listing's parameters. Empty values are left out."""


class Grant(NamedTuple):
    """What a login adds to each request. With neither headers nor a query, requests are anonymous."""

    headers: Mapping[str, str] = {}
    query: str = ""
    advice: str = ""
    project: str = ""
    """Who pays, where the requester does."""


def anonymous(why: str) -> Grant:
    return Grant(advice=_ANONYMOUS + why)


def grant_login(find: Callable[[], tuple[Grant, float]], clock: Clock) -> Login[Grant]:
    """`find` may block. An SDK cannot tell a login that is gone from one that is down, so one that has given a token
    is tried again, and never given up for anonymous requests.
    """

    async def renew() -> tuple[Grant, float]:
        has_worked = login.latest is not None and bool(login.latest.headers)
        try:
            grant, lasts = await on_thread(find)
        except Fault as fault:
            raise (Fault(fault.reason, fault.detail) if has_worked else fault) from None
        if has_worked and not grant.headers:
            raise Fault("credentials", f"the login cannot be renewed, since {grant.advice.removeprefix(_ANONYMOUS)}")
        return grant, lasts

    login = Login(renew, clock)
    return login


def install_line(extra: str) -> str:
    return f"the daemon lacks the extra '{extra}'. In a clone of rangefetch, run: pip install '.[{extra}]'"


class BucketBackend(HttpBackend):
    def split(self, url: str) -> tuple[str, str]:
        """The bucket and the key."""
        bucket, _, key = url.partition("://")[2].partition("/")
        return bucket, key

    def is_store(self, url: str) -> bool:
        return True

    def lists_current_versions(self, url: str) -> bool:
        return True

    async def read(self, request: Request) -> Reply:
        if not self.split(request.replica.url)[1]:
            raise Fault("not_found", "it is a bucket. Name an object in it", AT_ONCE, NotFound)
        return await super().read(request)

    async def _ask_head(self, request: Request, part: int) -> Mapping[str, str]:
        with contextlib.closing((await self._follow(replace(request, head_of_part=part))).response) as response:
            return response.headers

    async def list(self, request: Request, query: ListQuery) -> ListPage | None:
        return await self._list_as_the_store_does(request, query)

    async def _list_as_the_store_does(self, request: Request, query: ListQuery) -> ListPage:
        folder = self.split(request.replica.url)[1]
        query = query._replace(
            prefix=folder + query.prefix, start_after=query.start_after and folder + query.start_after
        )
        body = b""

        async def fetch(parameters: Mapping[str, str]) -> bytes:
            nonlocal body
            text = "&".join(f"{name}={quote(value, safe='')}" for name, value in sorted(parameters.items()) if value)
            with contextlib.closing((await self._follow(request, query=text)).response) as response:
                body = await receive_all(response, _MAX_LISTING)
            return body

        try:
            objects, folders, token = await self.list_bucket(request, query, fetch)
            return ListPage(
                [item._replace(key=item.key[len(folder) :]) for item in objects if item.key.startswith(folder)],
                [name[len(folder) :] for name in folders if name.startswith(folder)],
                token or None,
            )
        except (ElementTree.ParseError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise Fault("malformed", f"200 with {len(body)} bytes that are not a whole listing", LONG) from None

    @abstractmethod
    async def list_bucket(self, request: Request, query: ListQuery, fetch: Fetch) -> ListPage:
        """The query's keys are the bucket's own. Raises a Fault, or whatever its parser raises."""

    async def granted(self, site: Site, login: Login[Grant], url: Callable[[Grant], str]) -> Prepared:
        """For a store whose login gives the same headers and query for every request."""
        grant = anonymous("its source has anonymous = true") if site.anonymous else await login.get()
        address = url(grant)
        address += f"{'&' if '?' in address else '?'}{grant.query}" if grant.query else ""
        renew = None if site.anonymous else partial(login.differs_after_refusal, grant)
        headers, lasts = {**grant.headers, **dict(site.headers)}, math.inf if site.anonymous else login.renewed_in()
        return Prepared(address, headers, True, advice={"": grant.advice}, renew=renew, lasts=lasts)


def checked_xml(body: bytes, root: str) -> bytes:
    """Raises a ValueError unless the document has this root element, and declares no entities."""
    if b"<!DOCTYPE" in body or b"<!ENTITY" in body:
        raise ValueError
    _, first = next(ElementTree.iterparse(io.BytesIO(body), ["start"]))
    if first.tag.rpartition("}")[2] != root:
        raise ValueError
    return body


def iso_time(text: str | None) -> float:
    try:
        return datetime.fromisoformat(text or "").timestamp()
    except (ValueError, OverflowError):
        return 0.0
