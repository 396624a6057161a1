"""Typed fields out of a parsed JSON or YAML document. A wrong field raises Invalid, named by its place."""

from typing import Any

from rangefetch.errors import Invalid, printable
from rangefetch.ranges import MAX_OFFSET
from rangefetch.urls import redact


def wrong(value: object, place: str, expected: str) -> Invalid:
    if value is None:
        return Invalid(f"{place} is missing; expected {expected}")
    found = "a list" if isinstance(value, list) else "a table" if isinstance(value, dict) else None
    if isinstance(value, int) and abs(value) > MAX_OFFSET:
        found = "a number past 64 bits"
    if isinstance(value, str):
        value = redact(value)
    return Invalid(f"{place} is {found or printable(repr(value), 60)}; expected {expected}")


def table(value: object, place: str) -> dict[Any, Any]:
    if not isinstance(value, dict):
        raise wrong(value, place, "a table of keys and values")
    return value


def items(value: object, place: str) -> list[Any]:
    if not isinstance(value, list):
        raise wrong(value, place, "a list")
    return value


def text(value: object, place: str) -> str:
    if not isinstance(value, str) or not value:
        raise wrong(value, place, "text")
    return value


def count(value: object, place: str) -> int:
    """A whole number from 0 up, also where a tool has saved it as `12.0`."""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    if not isinstance(value, int) or isinstance(value, bool) or not 0 <= value <= MAX_OFFSET:
        raise wrong(value, place, "a whole number from 0 up")
    return value


def flag(value: object, place: str) -> bool:
    if not isinstance(value, bool):
        raise wrong(value, place, "true or false")
    return value


def file_name(value: object, place: str) -> str:
    """A file in or below the folder of the index that names it."""
    name = text(value, place)
    if name.startswith("/") or "://" in name or "\0" in name or ".." in name.split("/"):
        raise wrong(name, place, "a name inside the index's own folder")
    return name
