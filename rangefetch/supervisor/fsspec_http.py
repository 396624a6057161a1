"""fsspec's file system for the web, with a run's data read through the daemon.

aiohttp ignores `http_proxy`, and no proxy can cache https. So `run` puts a copy of this file on the command's
PYTHONPATH, with an entry point that replaces fsspec's own class. It runs in the trainer's Python, without rangefetch.
"""

from __future__ import annotations

import contextvars
import os
from typing import Any

from fsspec.implementations import http

_LOGINS = ("headers", "auth", "cookies", "params")
_listing = contextvars.ContextVar("listing", default=False)


class HTTPFileSystem(http.HTTPFileSystem):  # type: ignore[misc]
    def encode_url(self, url: str) -> Any:
        found, base = super().encode_url(url), os.environ.get("RANGEFETCH_URL", "")
        text, data = str(found.with_fragment(None)), tuple(os.environ.get("RANGEFETCH_WEB_DATA", "").split())
        # The daemon sends no reader's headers on, and takes a page of links for an error.
        has_login = any(given.get(name) for given in (self.kwargs, self.client_kwargs) for name in _LOGINS)
        if has_login or _listing.get() or not base or not text.startswith(data) or text.startswith(base):
            return found
        return type(found)(f"{base}/{text.replace('://', '/', 1)}", encoded=True)

    async def _ls_real(self, *arguments: Any, **options: Any) -> Any:
        token = _listing.set(True)
        try:
            return await super()._ls_real(*arguments, **options)
        finally:
            _listing.reset(token)
