"""`rangefetch config`."""

import json
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import click

from rangefetch import urls
from rangefetch.cache.default_folder import candidates
from rangefetch.cli.phrases import counted, table
from rangefetch.cli.serve import serve_options
from rangefetch.config import OPTIONS, Floor, Settings
from rangefetch.config_files import load_lock, load_settings
from rangefetch.errors import printable
from rangefetch.sources import Site
from rangefetch.units import format_duration, format_size

_PLAIN_KEYS = ("profile", "region", "addressing_style", "anonymous", "requester_pays", "ignore_query", "stored_bytes")


@click.command()
@serve_options
def config(**flags: Any) -> None:
    """Check the settings that `serve` would have, and print them without secrets.

    Each is shown with the flag, variable or file that it comes from. The exit status is 2 if they are bad.
    """
    settings = load_settings(flags)
    from rangefetch.server.validation import validate  # It is slow to load, and `--help` loads every command.

    validate(settings)
    if "cache_dirs" not in settings.given_by:
        settings = replace(settings, cache_dirs=(candidates(settings.cache_dirs[0])[0],))
    load_lock(settings)
    given_by = {**settings.given_by, "cache_dir": settings.given_by.get("cache_dirs", "default")}
    rows = [(name, given_by.get(name, "default"), value) for name, value in _values(settings)]
    for line in table([("SETTING", "FROM", "VALUE"), *rows]):
        click.echo(printable(line, 4000))


def _values(settings: Settings) -> Iterator[tuple[str, str]]:
    for name in OPTIONS:
        if name == "cache_dir":
            yield from ((name, str(folder)) for folder in settings.cache_dirs)
        else:
            yield name, _shown(name, getattr(settings, name))
    yield "tokens", f"{counted(len(settings.tokens), 'token')}, not shown" if settings.tokens else "none"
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
