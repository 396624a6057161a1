"""Copying a corpus into a folder as complete, verified files."""

import os
import shutil
from collections.abc import Mapping
from dataclasses import dataclass

from rangefetch import sniff
from rangefetch.client.threads import concurrently
from rangefetch.corpus import destination
from rangefetch.corpus.first_page import named_as_data
from rangefetch.corpus.locations import show
from rangefetch.corpus.meter import Meter, SilentMeter, measure
from rangefetch.corpus.shards import Corpus, Shard
from rangefetch.corpus.store import ERROR_TEXT, Store, saved_instead
from rangefetch.digests import Digests, Mismatch
from rangefetch.errors import Error, Invalid, ObjectChanged, Unavailable, printable
from rangefetch.ranges import PAGE
from rangefetch.units import format_size

_THREADS = 8


@dataclass(frozen=True, slots=True)
class Copied:
    file: Shard
    size: int = 0
    written: bool = False
    """False if the file was already there."""
    failure: str | None = None


def download_corpus(
    corpus: Corpus,
    store: Store,
    folder: str,
    meter: Meter,
    failed: Mapping[str, Error] | None = None,
    *,
    overwrite: bool = False,
) -> list[Copied]:
    """One failure does not stop the rest. An index comes last, and only if all its shards are there."""
    files = [*corpus.shards, *corpus.indexes]
    sizes = measure(files, store, meter, failed or {})
    clashes = name_clashes(files)
    try:
        os.makedirs(folder, exist_ok=True)
    except OSError as error:
        raise Unavailable(f"cannot make the folder {show(folder)}: {error.strerror}") from None
    _require_space(folder, files, sizes)
    incomplete: set[str] = set()
    count = len(corpus.shards)

    def one(number: int) -> Copied:
        file, size = files[number], sizes[number]
        try:
            if isinstance(size, Error):
                raise size
            if number in clashes:
                raise Invalid(clashes[number])
            if number >= count and (file.location in incomplete or (file.source and file.source in incomplete)):
                raise Unavailable("the index is not written, because some of its dataset's files are missing")
            return Copied(file, size, _download(file, store, folder, meter, overwrite))
        except OSError as error:
            incomplete.update(mention.source for mention in (file, *file.others))
            cause = str(error)
            if not isinstance(error, Error):
                cause = f"cannot write {show(os.path.join(folder, file.name))}: {error.strerror}"
            cause = cause if cause.startswith(file.shown) else f"{file.shown}: {cause}"
            # No message shows a query, which may be all that tells two links apart.
            return Copied(file, failure=f"{printable(file.name)}: {cause}" if file.shown.endswith("?...") else cause)
        finally:
            meter.advance(files=1)

    nested = [number for number in range(count, len(files)) if files[number].source]
    outer = [number for number in range(count, len(files)) if not files[number].source]
    return [outcome for stage in (range(count), nested, outer) for outcome in concurrently(one, stage, _THREADS)]


def replace_copy(file: Shard, store: Store, folder: str, name: str) -> None:
    """Makes `name` below `folder` a new copy of a file that has been found sound."""
    with destination.output_path(folder, name, file.location) as path, path.part(store.version(file.location)) as part:
        _fill(part, file, store, SilentMeter())
        part.finish()


def _download(file: Shard, store: Store, folder: str, meter: Meter, overwrite: bool) -> bool:
    """False if a whole copy was there, and was left alone."""
    size, version = store.size(file.location), store.version(file.location)
    for sizes in (mention.sizes for mention in (file, *file.others)):
        if sizes and size not in sizes:
            raise Unavailable(f"it has {size:,} bytes, but its index or list says {sizes[0]:,}. Run rangefetch check.")
    # The daemon refuses such a remote file itself.
    if not file.remote and (what := _saved_instead(store.read(file.location, 0, min(size, PAGE)), file.location)):
        raise Unavailable(f"it holds no data, only the {what} that was saved in its place. Run rangefetch check.")

    def require_replaceable(path: destination.OutputPath) -> None:
        if not overwrite and path.holds_other_work(version):
            raise Invalid(
                f"{show(os.path.join(folder, file.name))} has other contents, and is not get's own copy of this file. "
                "Move it away, or give --overwrite."
            )

    with destination.output_path(folder, file.name, file.location) as path:
        # Asked twice: a finished folder need not be writable, and another process may finish while we wait.
        if not _is_there(path, file, store):
            require_replaceable(path)
            before = path.status()
            with path.part(version) as part:
                if _is_unchanged(before, path.status()) or not _is_there(path, file, store):
                    _fill(part, file, store, meter)
                    require_replaceable(path)
                    part.finish()
                    return True
                part.discard()
    meter.advance(skipped=size)
    return False


def _saved_instead(head: bytes, name: str) -> str | None:
    is_message = named_as_data(name) and not name.lower().endswith(".jsonl") and sniff.is_complaint(head)
    return saved_instead(head, name) or (ERROR_TEXT if is_message else None)


def _is_unchanged(before: os.stat_result | None, now: os.stat_result | None) -> bool:
    return before is not None and now is not None and os.path.samestat(before, now)


def _digests(file: Shard, store: Store) -> Digests:
    return Digests([*file.all_digests, *store.digests(file.location)], store.size(file.location))


def _is_there(path: destination.OutputPath, file: Shard, store: Store) -> bool:
    status, size, version = path.status(), store.size(file.location), store.version(file.location)
    if status is None or status.st_size != size:
        return False
    is_the_source = not file.remote and os.path.samestat(status, os.stat(file.location))
    if not Digests(file.all_digests) and (is_the_source or status.st_mtime_ns == destination.stamp(status, version)):
        return True
    if digests := _digests(file, store):
        for piece in path.pieces():
            digests.update(piece)
        return digests.mismatch() is None
    return path.holds_other_work(version) and path.has_bytes(store.stream(file.location, 0, size))


def _fill(part: destination.PartFile, file: Shard, store: Store, meter: Meter) -> None:
    wrong = _copy(part, file, store, meter)
    if wrong and file.remote:
        store.mend(file.location, file.all_digests)
        wrong = _copy(part, file, store, SilentMeter())
    if wrong:
        raise Unavailable(f"its {wrong.algorithm} is {wrong.found}, but its index or list says {wrong.expected}.")


def _copy(part: destination.PartFile, file: Shard, store: Store, meter: Meter) -> Mismatch | None:
    size, digests = store.size(file.location), _digests(file, store)
    if not part.resume(digests.update):
        digests = Digests(digests.expected, size)
    meter.advance(skipped=part.length)
    try:
        for piece in store.stream(file.location, part.length, size - part.length, verify=False):
            part.append(piece)
            digests.update(piece)
            meter.advance(len(piece))
        if store.version(file.location) != part.version:
            raise ObjectChanged("it changed while it was being copied. Run the command again.")
    except ObjectChanged:
        part.discard()
        raise
    if wrong := digests.mismatch():
        part.discard()
    return wrong


def name_clashes(files: list[Shard]) -> dict[int, str]:
    """The files whose name an earlier file has, or that another needs as a folder."""
    folders: dict[str, Shard] = {}
    for file in files:
        name = file.name
        while (name := name.rpartition("/")[0]) and name not in folders:
            folders[name] = file
    owners: dict[str, Shard] = {}
    clashes = {}
    for number, file in enumerate(files):
        other = folders.get(file.name) or owners.setdefault(file.name, file)
        if other is not file:
            clashes[number] = (
                f"its name '{printable(file.name)}' is also needed for {other.shown}. Put it into another folder."
            )
    return clashes


def _require_space(folder: str, files: list[Shard], sizes: list[int | Error]) -> None:
    def held(name: str) -> int:
        try:
            return os.lstat(os.path.join(folder, name)).st_size
        except (OSError, ValueError):
            return 0

    needed = sum(
        max(0, size - held(file.name) - held(destination.part_name(file.name)))
        for file, size in zip(files, sizes, strict=True)
        if isinstance(size, int)
    )
    disk = shutil.disk_usage(folder)
    if disk.total and needed > disk.free:  # Some network mounts report no size at all.
        raise Unavailable(
            f"the corpus needs {format_size(needed)} more in {show(folder)}, "
            f"which has {format_size(disk.free)} free. Make room, or get a part of it."
        )
