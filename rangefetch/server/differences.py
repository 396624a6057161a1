"""Telling a command where its store settings differ from this daemon's."""

import os

from rangefetch import store_settings
from rangefetch.errors import Invalid
from rangefetch.server.call import Call
from rangefetch.server.core import Core


class Differences:
    def __init__(self, core: Core) -> None:
        self._core, self._variables = core, store_settings.of_environment(os.environ)

    async def serve(self, call: Call) -> list[str]:
        """As `store_settings.differences`. A digest of a weak password could be reversed, so none is sent back."""
        match await call.json():
            case {"asked": dict(asked), "exactly": list(exactly), "ignored": list(ignored)} if all(
                isinstance(settings, dict) for settings in asked.values()
            ):
                own = self._variables | store_settings.of_settings(self._core.settings)
                return store_settings.differences(asked, own, exactly=exactly, ignored=ignored)
        raise Invalid("the request's body must have asked, exactly and ignored")
