"""The backend for http and https URLs. It gives each host its own login from `.netrc`, also after a redirect.

A login is the daemon's credential, so only privileged readers get its use.
"""

import math
import netrc
from collections.abc import Mapping
from functools import partial
from typing import NamedTuple
from urllib.parse import quote, urlsplit

from rangefetch.errors import printable
from rangefetch.origin.backend import Request
from rangefetch.origin.http.backend import BackendSetup, HttpBackend
from rangefetch.origin.http.dialer import basic_login
from rangefetch.origin.http.redirects import HostLogin, Prepared, lacks_login
from rangefetch.origin.login import Login
from rangefetch.tasks import on_thread


class Netrc(NamedTuple):
    by_host: Mapping[str, str] = {}
    """The value of each host's authorization header."""
    problem: str = ""

    @classmethod
    def read(cls, path: str) -> "Netrc":
        """The entry `default` is left out, since it would give its password to whichever host a reader names."""
        try:
            hosts = netrc.netrc(path).hosts
        except FileNotFoundError:
            return cls()
        except (netrc.NetrcParseError, OSError, ValueError) as error:  # The parser's own words may quote a password.
            cause = getattr(error, "strerror", None) or f"line {getattr(error, 'lineno', 1)} is not in its format"
            return cls(problem=f"The daemon cannot read the logins in {printable(path)}: {cause}")
        pairs = {host: f"{quote(user)}:{quote(password or '')}" for host, (user, _, password) in hosts.items()}
        return cls({host.lower(): basic_login(pair) for host, pair in pairs.items() if host != "default"})

    def login_for(self, privileged: bool, url: str) -> HostLogin:
        if (host := urlsplit(url).hostname or "") not in self.by_host:
            return HostLogin("", self.problem)
        if privileged:
            return HostLogin(self.by_host[host], f"The daemon sent the login for {host} from its .netrc")
        return HostLogin("", "Over TCP, the daemon uses its .netrc only for a prefix in --allow, or in a run's --data")


class WebBackend(HttpBackend):
    def __init__(self, setup: BackendSetup) -> None:
        super().__init__(setup)
        home = setup.environ.get("HOME")
        self._path = setup.environ.get("NETRC") or (f"{home}/.netrc" if home else "")
        self._netrc = Login[Netrc](partial(on_thread, lambda: (Netrc.read(self._path), math.inf)), self._clock)
        self._netrc.latest = Netrc.read(self._path) if self._path else None

    @property
    def has_token(self) -> bool:
        return bool(self._netrc.latest and self._netrc.latest.by_host)

    async def prepare(self, request: Request, query: str) -> Prepared:
        prepared = await super().prepare(request, query)
        if (used := self._netrc.latest) is None:
            return prepared
        login_for = partial(used.login_for, request.demand.privileged)
        own = login_for(prepared.url) if lacks_login(prepared.url, prepared.headers) else HostLogin("", "")
        return prepared._replace(
            headers=prepared.headers | ({"Authorization": own.header} if own.header else {}),
            private=prepared.private or bool(own.header),
            advice={"": own.advice},
            renew=partial(self._netrc.differs_after_refusal, used),
            login_for=login_for,
        )

    async def close(self) -> None:
        self._netrc.close()
