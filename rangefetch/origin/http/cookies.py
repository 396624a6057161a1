"""The cookies of one chain of redirects. They go where a browser would send them, and are never stored."""

import io
import warnings
from collections.abc import Mapping
from email.message import Message
from functools import cached_property
from http.cookiejar import CookieJar
from typing import Any
from urllib.request import Request
from urllib.response import addinfourl


class Cookies:
    used = False
    private = False
    """Whether a request of the chain had the daemon's credentials, which a cookie may now stand for."""

    @cached_property
    def _jar(self) -> CookieJar:
        return CookieJar()

    def take(self, url: str, headers: Mapping[str, str]) -> None:
        """Keep those that a reply from `url` sets."""
        message = Message()
        for name, value in headers.items():
            if name.lower() == "set-cookie" and value.isascii():
                message["Set-Cookie"], self.used = value, True
        if len(message):
            response: Any = addinfourl(io.BytesIO(), message, url)
            with warnings.catch_warnings(action="ignore"):  # It prints a traceback for a Max-Age with no value.
                self._jar.extract_cookies(response, Request(url))

    def header(self, url: str) -> str:
        """The value of the Cookie header for a request, or ""."""
        if not self.used:
            return ""
        self._jar.add_cookie_header(request := Request(url))
        return request.get_header("Cookie", "")
