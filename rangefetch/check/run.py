"""Checking every file of a corpus: what holds for any format, and then the file's own."""

import collections
import contextlib
import dataclasses
import re
from collections.abc import Callable, Iterable, Mapping, Sequence

from rangefetch.check.file import CheckedFile, Context, Damaged, Options
from rangefetch.check.findings import REPLACE, FileReport, Finding, Report, Severity, cause
from rangefetch.check.format import Format
from rangefetch.client.threads import concurrently
from rangefetch.corpus import Corpus, Shard, Store
from rangefetch.corpus.locations import show
from rangefetch.corpus.meter import Meter, SilentMeter, measure
from rangefetch.corpus.store import ERROR_REPLY, ERROR_TEXT, HTML_PAGE, LFS_POINTER, refusal, saved_instead
from rangefetch.digests import Digest
from rangefetch.errors import Denied, Error, NotFound, ObjectChanged

_THREADS = 8

_MARKER = re.compile(r"(\.(lock|done|success|keep|gitkeep)|^_success|_\$folder\$)$")
"""Names of files that are empty on purpose."""
_NOT_DATA = {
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
    ERROR_TEXT: ("error-reply", "The server sent a message in place of the data. Check the URL, and try again later."),
}
_FAILURES: tuple[tuple[type[Error], str, str], ...] = (
    (NotFound, "missing", "Correct its name, upload it, or leave it out of the corpus."),
    (Denied, "unreadable", "Check your credentials and the file's permissions."),
    (ObjectChanged, "unreadable", "Wait until nothing writes to it, and check again."),
    (Error, "unreadable", "Check the origin or the disk, and try again."),
)


def files_to_check(corpus: Corpus) -> list[Shard]:
    """An index with no facts was checked when it was read."""
    return [*corpus.shards, *(index for index in corpus.indexes if index.facts is not None)]


def check_corpus(
    corpus: Corpus,
    store: Store,
    formats: Sequence[Format],
    options: Options | None = None,
    meter: Meter | None = None,
    earlier: Iterable[Finding] = (),
    failed: Mapping[str, Error] | None = None,
    pin: str | None = None,
) -> Report:
    """Reads through the cache, so a prefetch and a check of one corpus fetch each byte once.

    `earlier` findings, about indexes that could not be read, lead the report. Files that are known to have `failed` are
    not read. One that fails its digest is taken out of the `pin` and the cache.
    """
    context = Context(store, options or Options(), meter or SilentMeter())
    steps = [one.after_check(corpus, context) for one in formats if one.after_check]

    files, failed = files_to_check(corpus), failed or {}
    files += (index for index in corpus.indexes if index.facts is None and index.location in failed)
    sizes = measure(files, store, context.meter, failed)

    def check_once(number: int, context: Context) -> CheckedFile:
        shard, size = files[number], sizes[number]
        try:
            if isinstance(size, Error):
                raise size
            file = CheckedFile(shard, size, context, _digests_of_store(shard, formats, context))
        except Error as error:
            _failure(file := CheckedFile(shard, 0, context), error, shard.location in failed)
        _each_description(file, lambda one: _examine(one, formats))
        return file

    def check(number: int) -> CheckedFile:
        file = first = check_once(number, context)
        if file.shard.remote and _fails_digest(file):
            with contextlib.suppress(Error):  # The damage may have been done on the way here.
                store.mend(file.shard.location, file.shard.all_digests)
                file = check_once(number, dataclasses.replace(context, meter=SilentMeter()))
        for step in steps:
            step(file)
        if file.shard.location in store.unconfirmed:
            advice = "The cached copy was checked. The origin may have another version by now."
            file.warn("not-confirmed", "", "the origin's current version", "no answer from it", advice)
        for one in {first, file}:
            one.close()
        return file

    checked = concurrently(check, range(len(files)), _THREADS)
    store.discard((file.shard.location for file in checked if _fails_digest(file)), pin)
    return _summed_up(checked, earlier, {index.location for index in corpus.indexes})


def _digests_of_store(shard: Shard, formats: Sequence[Format], context: Context) -> list[Digest]:
    options = context.options
    wanted = options.reads_for_checksum or reads_through(shard, formats, options)
    return (
        context.store.digests(shard.location) if wanted and not (options.structure_only or options.headers_only) else []
    )


def _fails_digest(file: CheckedFile) -> bool:
    return any(finding.code == "wrong-digest" for finding in file.findings)


def reads_through(shard: Shard, formats: Sequence[Format], options: Options) -> bool:
    """Whether checking the shard may read all its bytes."""
    mentions = (shard, *shard.others)
    if not options.structure_only and any(one.digests for one in mentions):
        return True
    return not all(any(format.reads_little(one, options) for format in formats) for one in mentions)


def sample_of(corpus: Corpus, count: int) -> Corpus:
    """So many of its shards, spread evenly."""
    shards = corpus.shards
    chosen = tuple(shards[number * len(shards) // count] for number in range(count)) if count < len(shards) else shards
    return dataclasses.replace(corpus, shards=chosen)


def _summed_up(checked: list[CheckedFile], earlier: Iterable[Finding], indexes: set[str]) -> Report:
    files = [file.shard for file in checked]
    doubts = (Severity.ERROR, Severity.UNCHECKED)
    doubted = {file.shard.location for file in checked if any(one.severity in doubts for one in file.findings)}
    # The files of an index that is itself checked were checked through it, so they share its verdict.
    doubted |= {shard.location for shard in files if shard.source in indexes and shard.source in doubted}
    return Report(
        findings=(*earlier, *(finding for file in checked for finding in file.findings)),
        files=len(files),
        sound=len(files) - len(doubted),
        size=sum(file.size for file in checked),
        tokens=sum(file.tokens for file in checked),
        formats=collections.Counter(file.format for file in checked),
        checked=tuple(map(_report, checked)),
    )


def _report(file: CheckedFile) -> FileReport:
    checks = dict.fromkeys([*file.checks, "token ids"] if file.tokens else file.checks)
    return FileReport(file.shard.shown, file.format, tuple(checks), file.sample_count, file.token_count)


def _each_description(file: CheckedFile, examine: Callable[[CheckedFile], None]) -> None:
    """A file that several indexes or configs describe has to satisfy them all."""
    _guarded(file, examine)
    first = file.shard
    done = {(first.sizes, first.digests, first.facts)} if first.others else set()
    for shard in first.others:
        if file.failed or (description := (shard.sizes, shard.digests, shard.facts)) in done:
            continue
        done.add(description)
        again = CheckedFile(shard, file.size, dataclasses.replace(file.context, meter=SilentMeter()))
        _guarded(again, examine)
        file.tokens = max(file.tokens, again.tokens)
        file.checks += again.checks
        for finding in again.findings:
            if finding not in file.findings:
                source = show(shard.source) or "standard input"
                advice = (
                    f"{finding.advice} Several indexes or lists describe the file, and this value is from {source}."
                )
                file.findings.append(dataclasses.replace(finding, advice=advice))


def _guarded(file: CheckedFile, examine: Callable[[CheckedFile], None]) -> None:
    try:
        if not file.failed:
            examine(file)
    except Error as error:
        _failure(file, error)


def _examine(file: CheckedFile, formats: Sequence[Format]) -> None:
    if what := saved_instead(file.head, file.name):
        return _not_data(file, what)
    if not file.size:
        if _MARKER.search(file.name):
            file.format = "marker"
        else:
            expected = f"{file.shard.sizes[0]:,} bytes" if file.shard.sizes else "data"
            file.error("empty", "", expected, "an empty file")
        return None
    file.checks.append("first bytes")
    whole = _size_agrees(file)
    if file.options.headers_only and reads_through(file.shard, formats, file.options):
        return file.unchecked(
            "a file that its start tells enough of", "one that must be read through", "Leave out --headers-only."
        )
    try:
        _check_contents(file, formats)
    except Damaged as damage:
        file.error(*damage.args)
    if whole and (file.options.reads_for_checksum or file.shard.digests or file.is_mostly_read):
        _compare_digests(file)
    return None


def _check_contents(file: CheckedFile, formats: Sequence[Format]) -> None:
    for one in formats:
        if check := one.check_listed.get(type(file.shard.facts)):
            return _noting(file, one, lambda: check(file, file.shard.facts))
    claim, winner = max(((one.claim(file), one) for one in formats), key=lambda pair: pair[0])
    if claim:
        return _noting(file, winner, lambda: winner.check(file))
    advice = "Nothing inside it was checked. If it holds bare tokens, pass --dtype."
    return file.unchecked("a format that check knows", "another format", advice)


def _noting(file: CheckedFile, format: Format, check: Callable[[], None]) -> None:
    check()
    if format.checks and not any(finding.severity is Severity.UNCHECKED for finding in file.findings):
        file.checks.append(format.checks)


def _size_agrees(file: CheckedFile) -> bool:
    sizes = file.shard.sizes
    file.checks += (name for name, given in (("locked version", file.shard.locked), ("listed size", sizes)) if given)
    if not sizes or file.size in sizes:
        return True
    cause = "It is truncated" if file.size < sizes[0] else "It is not the file that was indexed"
    expected = f"{sizes[0]:,} bytes, as its index says"
    file.error("wrong-size", "", expected, file.size, f"{cause}, or the index is out of date. {REPLACE}")
    return False


def _compare_digests(file: CheckedFile) -> None:
    if file.digests:
        file.checks += (algorithm.partition("/")[0] for algorithm, _ in file.digests.expected)
        if wrong := file.wrong_digest():
            listed = (wrong.algorithm, wrong.expected) in file.shard.digests
            expected = f"the {wrong.algorithm} digest {wrong.expected}, as its {'index' if listed else 'store'} says"
            advice = f"It changed after it was {'indexed' if listed else 'stored'}. {REPLACE}"
            file.error("wrong-digest", "", expected, wrong.found, advice)
    elif unknown := file.digests.unknown:
        file.unchecked("a known kind of digest", ", ".join(unknown), "Its contents were not compared.")


def _not_data(file: CheckedFile, what: str) -> None:
    code, advice = _NOT_DATA[what]
    file.error(code, "", "data", f"{'a' if what == LFS_POINTER else 'an'} {what}", advice)


def _failure(file: CheckedFile, error: Error, by_lock: bool = False) -> None:
    if by_lock and isinstance(error, ObjectChanged):
        advice = "Restore it, or run rangefetch lock again."
        return file.error("changed", "", "the locked version", f"that {cause(error, file.shard.location)}", advice)
    if what := refusal(error):
        return _not_data(file, what)
    if error.reason == "checksum":
        return file.error("wrong-digest", "", "bytes that match", f"that {cause(error, file.shard.location)}")
    code, advice = next((code, advice) for kind, code, advice in _FAILURES if isinstance(error, kind))
    return file.error(code, "", "a readable file", cause(error, file.shard.location), advice)
