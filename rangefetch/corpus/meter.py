"""What long work tells a progress display."""

from collections.abc import Mapping
from typing import Protocol

from rangefetch.client.threads import concurrently
from rangefetch.corpus.shards import Shard
from rangefetch.corpus.store import Store
from rangefetch.errors import Error

_SIZING_THREADS = 16


class Meter(Protocol):
    def advance(self, count: int = 0, *, files: int = 0, skipped: int = 0) -> None: ...

    def update(self, done: int | None = None, total: int | None = None, *, files: int | None = None) -> None: ...


class SilentMeter:
    def advance(self, count: int = 0, *, files: int = 0, skipped: int = 0) -> None:
        pass

    def update(self, done: int | None = None, total: int | None = None, *, files: int | None = None) -> None:
        pass


def measure(files: list[Shard], store: Store, meter: Meter, failed: Mapping[str, Error]) -> list[int | Error]:
    """The size of each file, or why it has none, as for those known to have `failed`.

    Leaves the meter at the start of their total.
    """

    def size(file: Shard) -> int | Error:
        try:
            return failed.get(file.location) or store.size(file.location)
        except Error as error:
            return error.with_traceback(None)
        finally:
            meter.advance(files=1)

    store.prepare(file.location for file in files)
    sizes = concurrently(size, files, _SIZING_THREADS)
    meter.update(total=sum(size for size in sizes if isinstance(size, int)), files=0)
    return sizes
