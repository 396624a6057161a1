"""The shards of a wids index, and what wids makes of each."""

import itertools
from collections.abc import Iterable

from rangefetch.check.file import CheckedFile
from rangefetch.check.findings import REPLACE
from rangefetch.check.format import Format
from rangefetch.corpus import Shard, locations
from rangefetch.corpus.format import Document
from rangefetch.corpus.text import in_file, read_json
from rangefetch.errors import NotFound
from rangefetch.formats.tars import check_grouping, report_defect
from rangefetch.formats.wids.cache import WidsCache
from rangefetch.formats.wids.index import WidsShard, parse_index
from rangefetch.parsers import samples, tar
from rangefetch.parsers.tar import Flaw, Kind, Member

_NAME_FIELD = 100
_REWRITE = "Write the shard again with unique names of at most 100 bytes, and only regular files."


def _read(document: Document) -> None:
    source, nested, shards = document.location, [], []

    def load(reference: str) -> object:
        nested.append(location := locations.locate(reference, source))
        try:
            return read_json(document.store, location)
        except NotFound as error:
            raise in_file(locations.show(location), error) from None

    for entry in parse_index(document.json, source, load).shards:
        sizes = () if entry.filesize is None else (entry.filesize,)
        digests = (("md5", entry.md5sum),) if entry.md5sum else ()
        shards.append(Shard(locations.locate(entry.url, source), sizes, digests, entry, source, samples=entry.nsamples))
    for location in nested:
        document.builder.add_index(Shard(location, source=source or "-"))
    document.add_as_index(shards)


def _check(file: CheckedFile, entry: WidsShard) -> None:
    """wids has a tar reader of its own, which sees only the name field of the headers of regular files."""
    file.format = "wids tar"
    listing = tar.scan(file.read, file.size)
    if defect := listing.defect:
        report_defect(file, defect)
        if defect.flaw is Flaw.COMPRESSED:
            return
    seen: set[str] = set()
    reported: set[str] = set()

    def once(code: str, member: Member, wanted: str, found: str, effect: str, fatal: bool = True) -> None:
        if code not in reported:
            reported.add(code)
            report = file.error if fatal else file.warn
            report(code, f"member '{member.name[:300]}'", wanted, found, f"{effect} {_REWRITE}")

    as_seen = []
    for member in listing.members:
        if member.kind is not Kind.FILE:
            if member.kind is not Kind.DIRECTORY:
                kind = member.kind.name.lower().replace("_", " ")
                once("skipped-member", member, "a regular file", f"the kind '{kind}'", "wids skips it.", False)
            continue
        name = member.name
        if len(name) > _NAME_FIELD or not name.isascii():
            field = file.read(member.offset - tar.BLOCK, _NAME_FIELD).strip(b"\0")
            name = field.decode("utf-8", "replace")
            if name != member.name:
                found = f"one that wids reads as '{name}'"
                effect = "Samples merge, lose fields or fail to load."
                once("misread-name", member, "a name that fits a tar header", found, effect)
        if name in seen:
            once("duplicate-name", member, "each name once", "it again", "Every later sample gets wrong files.")
        if "." in name and samples.split_name(name) is None:
            effect = "wids takes it for part of a sample, though webdataset skips it."
            once("stray-member", member, "KEY.EXTENSION", "a hidden or metadata file", effect, False)
        seen.add(name)
        as_seen.append(member._replace(name=name))
    count, expected = count_samples(as_seen), entry.nsamples
    file.sample_count = count
    if not reported:
        check_grouping(file, list(samples.group(as_seen)))
    if count != expected:
        effect = "fails with 'list index out of range'" if count < expected else "silently skips the rest"
        cure = REPLACE if defect else "Correct nsamples, or index the shard again."
        file.error("wrong-count", "", f"{expected:,} samples, as nsamples says", count, f"wids {effect}. {cure}")


def count_samples(members: Iterable[Member]) -> int:
    """How many samples wids itself finds, as `widsindex` does for `nsamples`.

    Unlike webdataset, wids counts hidden and `__name__` files, and sees a repeated name only once. It also
    cuts names at 100 bytes, which this does not imitate.
    """
    names = dict.fromkeys(member.name for member in members if member.kind is Kind.FILE)
    return sum(1 for _ in itertools.groupby(_key(name) for name in names if "." in name))


def _key(name: str) -> str:
    last_dot = name.rindex(".")
    return name[: name.index(".", name.rfind("/", 0, last_dot) + 1)]


FORMAT = Format(
    checks="tar headers and samples",
    index_name="index.json",
    index_key="shardlist (wids)",
    json_keys=r'"wids_version"\s*:|"(shardlist|datasets)"\s*:\s*\[',
    recognise_json=lambda root, name: "wids_version" in root or "shardlist" in root,
    read=_read,
    check_listed={WidsShard: _check},
    after_check=lambda corpus, context: WidsCache(corpus, context, _check).check,
)
