"""Reading the settings again. All that can fail comes first, and then everything changes in one step."""

import asyncio
import logging
import ssl
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, fields, replace
from typing import NamedTuple

from rangefetch.config import Address, Settings, check_exposure
from rangefetch.errors import Error, Unavailable
from rangefetch.origin.http.dialer import Dialer
from rangefetch.protocol.messages import ReloadInfo
from rangefetch.server.access import Access
from rangefetch.server.core import Core
from rangefetch.server.validation import validate
from rangefetch.tasks import on_thread, unobserved

log = logging.getLogger(__name__)

_RELOADED = ("tokens", "token_file", "open_reads", "allow", "sources", "max_size", "min_free", "ca_file")
_OF_TLS = ("tls_cert", "tls_key")
_TIMEOUT = 10.0


class Loaded(NamedTuple):
    settings: Settings
    """What is in force from now on."""
    needs_restart: list[str]
    tls: ssl.SSLContext | None
    dialer: Dialer


@dataclass
class Reloader:
    _core: Core
    _read: Callable[[], Settings]
    _listening: Sequence[Address]
    _apply: Callable[[Loaded], Awaitable[None]]

    def __post_init__(self) -> None:
        self._turn = asyncio.Lock()

    async def reload(self, who: str) -> ReloadInfo:
        """Raises an Error, and changes nothing, if the settings are bad."""
        async with self._turn:
            before = self._core.settings
            try:
                loaded = await self._checked(before)
            except Error as error:
                log.error(
                    "%s asked for a reload, which changed nothing: %s", who, error, extra={"event": "reload_failed"}
                )
                raise
            await self._apply(loaded)
        changed = _differences(before, loaded.settings)
        waiting = f" A restart is needed for: {', '.join(loaded.needs_restart)}." if loaded.needs_restart else ""
        message = "%s reloaded the settings. Changed: %s.%s"
        log.info(message, who, ", ".join(changed) or "none", waiting, extra={"event": "reload"})
        return {"changed": changed, "needs_restart": loaded.needs_restart}

    async def _checked(self, before: Settings) -> Loaded:
        await asyncio.wait([loading := unobserved(on_thread(lambda: self._load(before)))], timeout=_TIMEOUT)
        if not loading.done():
            raise Unavailable(f"the files with the settings could not be read within {_TIMEOUT:.0f}s")
        settings = loading.result().settings
        for address in self._listening:  # The listeners stay, whatever the new settings say of them.
            check_exposure(settings, address)
        # A store may refuse a prefix, and the lock may need a source that has gone.
        Access(settings, await self._core.resolver.prepare(settings.sources))
        return loading.result()

    def _load(self, before: Settings) -> Loaded:
        wanted = self._read()
        tls, dialer = validate(wanted)
        names = (*_RELOADED, *(_OF_TLS if tls and before.tls_cert else ()))
        places = {name: place for name, place in before.given_by.items() if name.partition(".")[0] not in names}
        places |= {name: place for name, place in wanted.given_by.items() if name.partition(".")[0] in names}
        settings = replace(before, **{name: getattr(wanted, name) for name in names}, given_by=places)
        return Loaded(settings, _differences(settings, wanted), tls, dialer)


def _differences(one: Settings, other: Settings) -> list[str]:
    names = (field.name for field in fields(Settings) if field.compare)
    return [name for name in names if getattr(one, name) != getattr(other, name)]
