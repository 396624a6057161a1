"""A lock as a corpus: reading it, and finding which of its files have changed."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from rangefetch.client.control import error_in
from rangefetch.client.threads import concurrently
from rangefetch.corpus.first_page import FirstPage
from rangefetch.corpus.format import Claim, Document, DocumentFormat
from rangefetch.corpus.locations import show
from rangefetch.corpus.meter import Meter
from rangefetch.corpus.shards import Corpus, Shard
from rangefetch.corpus.store import Store
from rangefetch.corpus.text import BadLine, in_file, read_text
from rangefetch.errors import Error, Invalid
from rangefetch.protocol import lock, routes
from rangefetch.protocol.lock import LockedFile
from rangefetch.protocol.messages import VersionInfo, VersionQuestion

_THREADS = 2  # So that one batch's slowest file does not leave the origin idle.


def _recognise(page: FirstPage) -> Claim:
    if page.text.lstrip().startswith(f'{{"{lock.MARK}"'):
        return Claim.CERTAIN
    damaged = page.name.endswith(".lock") and (lock.MARK in page.text or '"first_page"' in page.text)
    return Claim.CERTAIN if damaged else Claim.NONE


def _parse(text: str) -> list[LockedFile]:
    try:
        return lock.parse(text)
    except Invalid as error:
        raise BadLine(str(error)) from None


def read(store: Store, location: str) -> list[LockedFile]:
    try:
        return _parse(read_text(store, location, lock.MAX_SIZE))
    except Invalid as error:
        raise in_file(show(location), error) from None


def _read(document: Document) -> None:
    files, builder = _parse(document.text), document.builder
    shards = {
        file.url: Shard(
            file.url,
            (file.size,),
            tuple(file.digests.items()),
            source=document.location,
            samples=file.samples,
            locked=file,
        )
        for file in files
    }
    builder.add(shards[url] for url in lock.sequence(files))
    builder.add((shards[file.url] for file in files if not file.index), in_sequence=False)
    for file in files:
        builder.call(file.url, file.name)
        if file.index:
            builder.add_index(replace(shards[file.url], source=""))


def ask(
    store: Store, question: VersionQuestion, files: Sequence[str] | Sequence[LockedFile], meter: Meter
) -> Iterator[VersionInfo]:
    """The daemon's answer about each file, in order."""

    def batch(start: int) -> list[VersionInfo]:
        answers = store.client.control.versions(question, files[start : start + routes.MAX_VERSIONS])
        meter.advance(files=len(answers))
        return answers

    step = 16 * routes.MAX_VERSIONS
    for start in range(0, len(files), step):
        starts = range(start, min(start + step, len(files)), routes.MAX_VERSIONS)
        for answers in concurrently(batch, starts, _THREADS):
            yield from answers


def locked_files(corpus: Corpus) -> list[LockedFile]:
    mentions = (one for file in (*corpus.shards, *corpus.indexes) for one in (file, *file.others))
    return [one.locked for one in mentions if one.locked]


def differences(files: Sequence[LockedFile], store: Store, meter: Meter, *, at_origin: bool) -> dict[str, Error]:
    """By URL, why a file is not the locked one, as readers would get it. `at_origin` asks the origin as well."""
    found: dict[str, Error] = {}
    store.skip_confirming(file.url for file in files)
    for question in ("origin", "served") if at_origin and files and not store.client.control.offline else ("served",):
        meter.update(files=len(found))
        files = [file for file in files if file.url not in found]
        errors = (error_in(answer) for answer in ask(store, question, files, meter))
        found |= {file.url: error for file, error in zip(files, errors, strict=True) if error}
    return found


FORMAT = DocumentFormat(recognise=_recognise, read=_read)
