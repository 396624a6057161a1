"""Settings as rows of text, for `rangefetch config`. No row has a secret."""

import json
from collections.abc import Iterator
from typing import Any

from rangefetch import urls
from rangefetch.config import OPTIONS, Floor, Settings
from rangefetch.sources import Site
from rangefetch.units import format_duration, format_size

_PLAIN_KEYS = ("profile", "region", "addressing_style", "anonymous", "requester_pays", "ignore_query", "stored_bytes")


def rows(settings: Settings) -> list[tuple[str, str, str]]:
    """Each setting's name, where it comes from, and its value."""
    given_by = {**settings.given_by, "cache_dir": settings.given_by.get("cache_dirs", "default")}
    return [(name, given_by.get(name, "default"), value) for name, value in _values(settings)]


def _values(settings: Settings) -> Iterator[tuple[str, str]]:
    for name in OPTIONS:
        if name == "cache_dir":
            yield from ((name, str(folder)) for folder in settings.cache_dirs)
        else:
            yield name, _shown(name, getattr(settings, name))
    yield "tokens", f"{count} token{'s' if count > 1 else ''}, not shown" if (count := len(settings.tokens)) else "none"
    for prefix in settings.allow or ["none"]:
        yield "allow", prefix
    for source in settings.sources:
        own, *mirrors = source.sites
        yield f"sources.{source.name}", _site(own, "immutable") if source.immutable else _site(own)
        yield from ((f"sources.{source.name}", f"mirror {_site(mirror)}") for mirror in mirrors)


def _shown(name: str, value: Any) -> str:
    if isinstance(value, Floor):
        return f"{value.share * 100:g}%" if value.share else format_size(value.size)
    if isinstance(value, float):
        return format_duration(value)
    if name == "max_size":
        return format_size(value)
    if name == "parent" and value:
        return urls.redact(value)
    return str(value).lower() if value is None or isinstance(value, bool) else str(value)


def _site(site: Site, *traits: str) -> str:
    parts = ["::".join(map(urls.redact, (site.root or site.prefix).split("::")))]
    parts += [f"endpoint {urls.redact(site.endpoint)}"] if site.endpoint else []
    parts += [key if value is True else f"{key} {value}" for key in _PLAIN_KEYS if (value := getattr(site, key))]
    hidden = [f"header {name}" for name, _ in site.headers] + [f"option {name}" for name in json.loads(site.options)]
    hidden += [name for name, secret in (("login", site.userinfo), ("query", site.query)) if secret]
    return ", ".join([*parts, *traits]) + (f"; not shown: {', '.join(hidden)}" if hidden else "")
