"""Checking every file of a corpus: what holds for any format, and then the file's own."""

import collections
import dataclasses
import re
from collections.abc import Callable, Iterable

from rangefetch.check import formats, wids_cache
from rangefetch.check.findings import REPLACE, Finding, Report, Severity
from rangefetch.check.subject import Context, Damaged, Options, Subject
from rangefetch.client.threads import concurrently
from rangefetch.corpus import Corpus, Shard, Store
from rangefetch.corpus.locations import show
from rangefetch.corpus.meter import Meter, Silent, measure
from rangefetch.corpus.shards import LevanterPart
from rangefetch.corpus.store import ERROR_REPLY, HTML_PAGE, LFS_POINTER, impostor, refusal
from rangefetch.errors import Denied, Error, NotFound, ObjectChanged

_THREADS = 8

_MARKER = re.compile(r"(\.(lock|done|success|keep|gitkeep)|^_success|_\$folder\$)$")
"""Names of files that are empty on purpose."""
_IMPOSTORS = {
    HTML_PAGE: (
        "html-page",
        "It is an error or sign-in page, not the data. Check the URL and your access, and fetch it again.",
    ),
    LFS_POINTER: (
        "lfs-pointer",
        "Run `git lfs pull`, or use a URL that resolves to the file, such as /resolve/ on Hugging Face.",
    ),
    ERROR_REPLY: (
        "error-reply",
        "A refusal from an object store was saved in place of the data. Fetch the file again.",
    ),
}
_FAILURES: tuple[tuple[type[Error], str, str], ...] = (
    (NotFound, "missing", "Correct its name, upload it, or leave it out of the corpus."),
    (Denied, "unreadable", "Check your credentials and the file's permissions."),
    (ObjectChanged, "unreadable", "Wait until nothing writes to it, and check again."),
    (Error, "unreadable", "Check the origin or the disk, and try again."),
)


def files_to_check(corpus: Corpus) -> list[Shard]:
    """Reading an index has checked it, unless it describes more than a list of files."""
    return [*corpus.shards, *(index for index in corpus.indexes if index.facts is not None)]


def check_corpus(
    corpus: Corpus,
    store: Store,
    options: Options | None = None,
    meter: Meter | None = None,
    earlier: Iterable[Finding] = (),
) -> Report:
    """Reads through the cache, so a prefetch and a check of one corpus fetch each byte once.

    `earlier` findings, about indexes that could not be read, lead the report.
    """
    context = _context(corpus, store, options or Options(), meter)
    cache = wids_cache.Cache(corpus, context)

    def examine(subject: Subject) -> None:
        _each_description(subject, _examine)
        cache.check(subject)

    return _run(files_to_check(corpus), context, examine, earlier)


def verify_corpus(corpus: Corpus, store: Store, meter: Meter | None = None) -> Report:
    """Compares only the sizes and digests that an index gives, and touches no other file."""

    def compare(subject: Subject) -> None:
        if _size_agrees(subject):
            _compare_digests(subject)

    files = [shard for shard in corpus.shards if any(one.sizes or one.digests for one in (shard, *shard.others))]
    return _run(files, _context(corpus, store, Options(), meter), lambda one: _each_description(one, compare), ())


def _context(corpus: Corpus, store: Store, options: Options, meter: Meter | None) -> Context:
    listed_by = collections.defaultdict(list)
    for shard in corpus.shards:
        listed_by[shard.source].append(shard)
    return Context(store, options, meter or Silent(), dict(listed_by))


def _run(
    files: list[Shard], context: Context, examine: Callable[[Subject], None], earlier: Iterable[Finding]
) -> Report:
    sizes = measure(files, context.store, context.meter)

    def one(number: int) -> tuple[list[Finding], str, int]:
        size = sizes[number]
        subject = Subject(files[number], size if isinstance(size, int) else 0, context)
        if isinstance(size, Error):
            _failure(subject, size)
        examine(subject)
        subject.done()
        return subject.findings, subject.format, subject.tokens

    results = concurrently(one, range(len(files)), _THREADS)
    doubted = {
        file.location
        for file, (findings, _, _) in zip(files, results, strict=True)
        if any(finding.severity in (Severity.ERROR, Severity.UNCHECKED) for finding in findings)
    }
    # A part of an array is only as sound as the ledger through which it was checked.
    doubted |= {file.location for file in files if isinstance(file.facts, LevanterPart) and file.source in doubted}
    return Report(
        findings=(*earlier, *(finding for findings, _, _ in results for finding in findings)),
        files=len(files),
        sound=len(files) - len(doubted),
        size=sum(size for size in sizes if isinstance(size, int)),
        tokens=sum(tokens for _, _, tokens in results),
        formats=collections.Counter(name for _, name, _ in results),
    )


def _each_description(subject: Subject, examine: Callable[[Subject], None]) -> None:
    """A file that several indexes or configs describe has to satisfy them all."""
    _guarded(subject, examine)
    first = subject.shard
    done = {(first.size, first.digests, first.facts)} if first.others else set()
    for shard in first.others:
        if subject.failed or (description := (shard.size, shard.digests, shard.facts)) in done:
            continue
        done.add(description)
        again = Subject(shard, subject.size, dataclasses.replace(subject.context, meter=Silent()))
        _guarded(again, examine)
        subject.tokens = max(subject.tokens, again.tokens)
        for finding in again.findings:
            if finding not in subject.findings:
                source = show(shard.source) or "standard input"
                advice = f"{finding.advice} It is described more than once, and this is by {source}."
                subject.findings.append(dataclasses.replace(finding, advice=advice))


def _guarded(subject: Subject, examine: Callable[[Subject], None]) -> None:
    try:
        if not subject.failed:
            examine(subject)
    except Error as error:
        _failure(subject, error)


def _examine(subject: Subject) -> None:
    if what := impostor(subject.head, subject.name):
        return _impostor(subject, what)
    if not subject.size:
        if _MARKER.search(subject.name):
            subject.format = "marker"
        else:
            expected = f"{subject.shard.sizes[0]:,} bytes" if subject.shard.sizes else "data"
            subject.error("empty", "", expected, "an empty file")
        return None
    whole = _size_agrees(subject)
    try:
        formats.check(subject)
    except Damaged as damage:
        subject.error(*damage.args)
    if whole:
        _compare_digests(subject)
    return None


def _size_agrees(subject: Subject) -> bool:
    sizes = subject.shard.sizes
    if not sizes or subject.size in sizes:
        return True
    cause = "It is truncated" if subject.size < sizes[0] else "It is not the file that was indexed"
    expected = f"{sizes[0]:,} bytes, as its index says"
    subject.error("wrong-size", "", expected, subject.size, f"{cause}, or the index is out of date. {REPLACE}")
    return False


def _compare_digests(subject: Subject) -> None:
    if subject.digests:
        subject.finish_digests()
        if wrong := subject.digests.mismatch():
            expected = f"the {wrong.algorithm} digest {wrong.expected}, as its index says"
            subject.error("wrong-digest", "", expected, wrong.found, f"It changed after it was indexed. {REPLACE}")
    elif unknown := subject.digests.unknown:
        subject.unchecked("a known kind of digest", ", ".join(unknown), "Its contents were not compared.")


def _impostor(subject: Subject, what: str) -> None:
    code, advice = _IMPOSTORS[what]
    subject.error(code, "", "data", f"{'a' if what == LFS_POINTER else 'an'} {what}", advice)


def _failure(subject: Subject, error: Error) -> None:
    if what := refusal(error):
        return _impostor(subject, what)
    code, advice = next((code, advice) for kind, code, advice in _FAILURES if isinstance(error, kind))
    found = str(error).removeprefix(subject.shard.shown).lstrip(",: ")
    return subject.error(code, "", "a readable file", found, advice)
