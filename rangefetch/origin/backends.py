"""The backend of each scheme in `schemes.py`."""

import pkgutil

from rangefetch.origin.backend import Backend
from rangefetch.origin.http.backend import BackendSetup
from rangefetch.schemes import SCHEMES


class Backends:
    def __init__(self, setup: BackendSetup) -> None:
        classes = {scheme.backend for scheme in SCHEMES.values()}
        made: dict[str, Backend] = {name: pkgutil.resolve_name(f"rangefetch.origin.{name}")(setup) for name in classes}
        self._by_scheme = {name: made[scheme.backend] for name, scheme in SCHEMES.items()}
        self._with_prefix = [backend for backend in made.values() if backend.web_prefix]

    def of(self, url: str) -> Backend:
        for backend in self._with_prefix:
            if url.startswith(backend.web_prefix):
                return backend
        return self._by_scheme[url.partition("://")[0]]

    async def close(self) -> None:
        for backend in set(self._by_scheme.values()):
            await backend.close()
