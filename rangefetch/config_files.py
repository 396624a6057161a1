"""Reading the files that settings come from, and the lock that they name."""

import os
import stat
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from rangefetch import config
from rangefetch.config import Settings
from rangefetch.decoding import decode_text
from rangefetch.errors import Invalid
from rangefetch.protocol import lock

_MAX_FILE = 4 * 1024 * 1024


def _read_text(path: Path, again: bool, most: int = _MAX_FILE) -> str:
    try:
        if again and not stat.S_ISREG(path.stat().st_mode):  # A pipe would read as empty, or block.
            raise Invalid("it is not a regular file, so it cannot be read again")
        with open(path, "rb") as file:
            raw = file.read(most + 1)
        if len(raw) > most:
            raise Invalid(f"it is over the limit of {most} bytes")
        return decode_text(raw)
    except UnicodeError:
        raise Invalid("it is not UTF-8 text") from None
    except OSError as error:
        raise Invalid(error.strerror or str(error)) from None


def load_settings(flags: Mapping[str, Any], *, again: bool = False) -> Settings:
    if flags.get("no_listen"):
        if flags.get("listen"):
            raise Invalid("--listen and --no-listen contradict each other")
        flags = {**flags, "listen": "off"}
    file = {}
    if path := flags.get("config") or os.environ.get("RANGEFETCH_CONFIG", "").strip():
        try:
            text = _read_text(Path(os.path.expanduser(path)), again)
            file = config.parse_file(text.replace("\r\n", "\n").replace("\r", "\n"))
        except Invalid as error:
            raise Invalid(f"the config file {path}: {error}") from None
    settings = config.build(flags, os.environ, file)
    if settings.token_file is not None and (flags.get("token_file") or not settings.tokens):
        try:
            tokens = config.parse_tokens(_read_text(settings.token_file, again))
            settings = replace(settings, tokens=tokens, given_by={**settings.given_by, "tokens": "the token file"})
        except Invalid as error:
            raise Invalid(f"the token file {settings.token_file}: {error}") from None
    return settings


def load_listings(settings: Settings) -> Any:
    """As `lock.listings_in`, after `load_lock`."""
    return lock.listings_in(_read_text(settings.locked, False, lock.MAX_SIZE)) if settings.locked else None


def load_lock(settings: Settings) -> list[lock.LockedFile]:
    try:
        text = _read_text(settings.locked, False, lock.MAX_SIZE) if settings.locked else None
        return [] if text is None else lock.parse(text, with_listed=True)
    except Invalid as error:
        raise Invalid(f"the lock {settings.locked}: {error}") from None
