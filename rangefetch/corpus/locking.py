"""Making a lock of a corpus."""

import base64
import contextlib
import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from rangefetch.client import indexes, notices
from rangefetch.client.control import error_in
from rangefetch.client.threads import concurrently
from rangefetch.corpus import locations, locks
from rangefetch.corpus.meter import Meter, SilentMeter
from rangefetch.corpus.shards import Corpus, Shard
from rangefetch.corpus.store import Store
from rangefetch.digests import Digests
from rangefetch.errors import Error, Invalid, ObjectChanged, Unavailable
from rangefetch.parsers import npy
from rangefetch.protocol.lock import LockedFile

_THREADS = 8
_MOST_FAILURES = 100


class Recorded(NamedTuple):
    files: dict[str, LockedFile]
    """By the location that the corpus has for it, which may differ from its URL in the lock."""
    failures: list[str]
    only_listed: set[str]
    """The locations whose SHA-256 no lock had before."""


def read_earlier(path: str, store: Store) -> dict[str, LockedFile] | None:
    """The lock that is about to be replaced. Anything else at its path is refused."""
    if not os.path.lexists(path) or not store.size(path):
        return None
    try:
        return {file.url: file for file in locks.read(store, path)}
    except Invalid as error:
        raise Invalid(f"{error}. It is left as it is.") from None


def record(corpus: Corpus, store: Store, earlier: Mapping[str, LockedFile], meter: Meter) -> Recorded:
    """Of a corpus with no local files. What is known of a file that has not changed is carried over."""
    shards = [*corpus.shards, *corpus.indexes]
    found = Recorded({}, [], set())
    answers = locks.ask(store, "origin", [shard.location for shard in shards], meter)
    for number, (shard, answer) in enumerate(zip(shards, answers, strict=True)):
        try:
            if error := error_in(answer):
                raise error
            file = LockedFile.from_json(answer["file"] | {"name": shard.given_name})
            file = replace(
                file, array=_array(base64.b64decode(answer["head"]), file), index=number >= len(corpus.shards)
            )
            found.files[shard.location] = file = _with_known(file, shard, before := earlier.get(file.url))
            in_locks = (one.digests.get("sha256") for one in (before, shard.locked) if one)
            if file.digests.get("sha256") not in in_locks:
                found.only_listed.add(shard.location)
        except Invalid:
            raise
        except Error as error:
            found.failures.append(str(error))
            if len(found.failures) >= _MOST_FAILURES:
                break
    return found


def _array(head: bytes, file: LockedFile) -> list[Any] | None:
    """None where a dataset has to look for itself."""
    if not file.called.endswith((".npy", ".bin")):
        return None
    with contextlib.suppress(Invalid):
        if (layout := npy.read_header(lambda offset, length: head[offset : offset + length], file.size)) is None:
            return []
        if layout.offset and layout.row_major and layout.dtype.kind in "iufb":
            return [layout.dtype.str, layout.offset, layout.count]
    return None


def _with_known(file: LockedFile, shard: Shard, earlier: LockedFile | None) -> LockedFile:
    digests, samples = dict[str, str](), None
    for one in (shard, *shard.others):
        if one.locked is None or one.locked.is_same_version(file):
            if one.sizes and file.size not in one.sizes:
                raise Unavailable(f"{shard.shown}: it has {file.size:,} bytes, but its index says {one.sizes[0]:,}.")
            for algorithm, value in one.digests:
                if digests.setdefault(algorithm, value) != value:
                    raise Unavailable(f"{shard.shown}: it is listed with two different {algorithm} digests.")
            samples = one.samples if samples is None else samples
    if earlier is not None and earlier.is_same_version(file):
        digests, samples = {**earlier.digests, **digests}, earlier.samples if earlier.samples is not None else samples
        if file.identity and earlier.revision:  # A repository's commit moves on while its files stay.
            file = replace(file, revision=earlier.revision, etag=earlier.etag, modified=earlier.modified)
    return replace(file, digests=dict(sorted(digests.items())), samples=samples)


def unread(found: Recorded) -> list[str]:
    """The locations that `add_checksums` has to read."""
    return [
        location
        for location, file in found.files.items()
        if "sha256" not in file.digests
        or location in found.only_listed
        or (file.samples is None and file.called.endswith(".tar"))
    ]


def add_checksums(found: Recorded, store: Store, meter: Meter) -> None:
    def read(location: str) -> None:
        file = found.files[location]
        try:
            (served,) = store.client.control.versions("served", [file], read_at=[location])
            if error := error_in(served):
                raise error
            if store.version(location) not in served["names"]:
                raise ObjectChanged(f"{file.url}: it changed while it was being locked. Run the command again.")
            if (sha256 := _sha256(location, file, store, meter)) is None:
                store.mend(location, list(file.digests.items()))
                sha256 = _sha256(location, file, store, SilentMeter())
            if sha256 is None:
                raise Unavailable(f"{file.url}: its bytes differ from one fetch to the next, and fail their digest.")
            digests = dict(sorted({**file.digests, "sha256": sha256}.items()))
            found.files[location] = replace(file, digests=digests, samples=_samples(location, file, store))
        except Error as error:
            found.failures.append(str(error))
        meter.advance(files=1)

    concurrently(read, unread(found), _THREADS)


def _sha256(location: str, file: LockedFile, store: Store, meter: Meter) -> str | None:
    """None if the bytes fail a digest that is known already."""
    sha256, known = hashlib.sha256(), Digests([*file.digests.items(), *store.digests(location)], file.size)
    for piece in store.stream(location, 0, file.size, verify=False):
        sha256.update(piece)
        known.update(piece)
        meter.advance(len(piece))
    return None if known.mismatch() else sha256.hexdigest()


def _samples(location: str, file: LockedFile, store: Store) -> int | None:
    if not file.called.endswith(".tar"):
        return None
    index = indexes.index_of(store.client, store.client.control, location)
    if index.defect and index.defect.fatal:
        raise Unavailable(f"{file.url}: {index.defect}. Run rangefetch check.")
    if index.defect:
        notices.say(f"{file.url}: {index.defect}. The lock takes its {index.sample_count:,} samples for the whole tar.")
    return index.sample_count


def in_order(found: Recorded, corpus: Corpus) -> list[LockedFile]:
    """Each file once, with its places among the training data unless sorting gives those."""
    files = {file.url: file for file in found.files.values()}
    wanted = [found.files[location].url for location in corpus.sequence if location in found.files]
    if wanted == sorted(url for url, file in files.items() if not file.index):
        return list(files.values())
    places: dict[str, list[int]] = {}
    for place, url in enumerate(wanted):
        places.setdefault(url, []).append(place)
    return [replace(file, order=None if file.index else places.get(url, [])) for url, file in files.items()]


def changes(earlier: Mapping[str, LockedFile], files: list[LockedFile]) -> Iterator[tuple[str, str]]:
    """The kind of each difference, and its URL."""
    now = {file.url: file for file in files}
    for url in sorted(earlier.keys() | now.keys()):
        if url not in earlier or url not in now:
            yield "added" if url in now else "removed", url
        elif not earlier[url].is_same_version(now[url]):
            yield "changed", url


def write(path: str, lines: Iterable[str]) -> None:
    """Replace the file in one step."""
    path = os.path.realpath(path)
    draft = f"{path}.{secrets.token_hex(4)}.part"
    try:
        with open(draft, "x", encoding="ascii") as file:
            file.writelines(lines)
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        with contextlib.suppress(OSError):
            os.unlink(draft)
        raise Unavailable(f"cannot write {locations.show(path)}: {error.strerror}") from None
