"""Sizes and durations as people write and read them."""

import re

from rangefetch.errors import Invalid, printable

_QUANTITY = re.compile(r"([0-9]{1,20}(?:\.[0-9]{0,20})?|\.[0-9]{1,20})\s*([a-z]*)\s*")
_BYTES = {"": 1, "b": 1} | {
    letter + suffix: base**power
    for power, letter in enumerate("kmgtp", 1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_SECONDS = {
    name: seconds
    for seconds, names in (
        (0.001, "ms"),
        (1, "s sec secs second seconds"),
        (60, "m min mins minute minutes"),
        (3600, "h hr hour hours"),
        (86400, "d day days"),
        (604800, "w week weeks"),
    )
    for name in names.split()
} | {"": 1}


def parse_size(text: str, *, least_bare: int = 0) -> int:
    """`200GiB`, `1.5 TB` or `4096` in bytes. A bare K, M, G or T is a power of 1024.

    A number with no unit is refused if it is below `least_bare`, unless it is 0.
    """
    match = _QUANTITY.fullmatch(text.strip().lower())
    if match is None or match[2] not in _BYTES:
        raise Invalid(f"'{printable(text)}' is not a size. Write it like 200GiB or 500MB.")
    number = float(match[1]) if "." in match[1] else int(match[1])
    if not match[2] and 0 < number < least_bare:
        raise Invalid(
            f"{match[1]} has no unit, so it would be {match[1]} bytes. Write it like {match[1]}GiB, or {match[1]}B."
        )
    return int(number * _BYTES[match[2]])


def parse_duration(text: str) -> float:
    """`90`, `500ms`, `10m` or `1h30m` in seconds."""
    rest, seconds = text.strip().lower(), 0.0
    while (match := _QUANTITY.match(rest)) and match[2] in _SECONDS:
        seconds += float(match[1]) * _SECONDS[match[2]]
        rest = rest[match.end() :]
        if not rest:
            return seconds
        if not match[2]:
            break
    raise Invalid(f"'{printable(text)}' is not a duration. Write it like 30s, 10m or 2h.")


def format_size(count: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB", "TiB"):
        if abs(count) < 1024 or unit == "TiB":
            break
        count /= 1024
    return f"{count:.0f} B" if unit == "B" else f"{count:.1f} {unit}"


def format_duration(seconds: float) -> str:
    for unit, length in (("d", 86400), ("h", 3600), ("m", 60)):
        if seconds >= length:
            return f"{round(seconds / length, 1):g}{unit}"
    return f"{round(seconds, 1):g}s"
