"""The entries of a listing."""

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Listed(NamedTuple):
    url: str
    size: int | None
    """None for a folder."""


def without_markers(entries: Iterable[Listed]) -> Iterator[Listed]:
    """A sorted listing, less each empty object that has the name of a folder beside it, as Hadoop leaves them."""
    held: dict[str, Listed] = {}
    undecided: list[str] = []  # Each begins with the one before it.
    for entry in entries:
        undecided = [url for url in undecided if entry.url.startswith(url)]
        for marker in [url for url in undecided if entry.url.startswith(f"{url}/")]:
            undecided.remove(marker)
            del held[marker]
        if entry.size == 0 and not entry.url.endswith("/") and entry.url not in undecided:
            undecided.append(entry.url)
        held[entry.url] = entry
        if not undecided:
            yield from held.values()
            held.clear()
        elif undecided == [entry.url]:
            yield from (one for one in held.values() if one is not entry)
            held = {entry.url: entry}
    yield from held.values()
