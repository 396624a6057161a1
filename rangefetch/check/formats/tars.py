"""WebDataset tars, and what wids makes of them."""

import re

from rangefetch.check import unpack
from rangefetch.check.findings import REPLACE
from rangefetch.check.formats import Claim
from rangefetch.check.subject import Subject
from rangefetch.corpus.shards import WidsShard
from rangefetch.formats import wids
from rangefetch.parsers import samples, tar
from rangefetch.parsers.tar import Flaw, Kind, Member
from rangefetch.ranges import MAX_OFFSET

_NAME = re.compile(r"\.(tar(\.\w{2,4})?|tgz)$")
_NAME_FIELD = 100
_LOST = "Loaders stop here without an error, and whatever followed is lost. "
_FLAWS = {
    Flaw.BAD_HEADER: ("bad-header", REPLACE),
    Flaw.TRUNCATED: ("truncated", REPLACE),
    Flaw.NO_END_MARKER: ("truncated", f"It was cut between members, or never closed. {_LOST}{REPLACE}"),
    Flaw.HALF_END_MARKER: ("truncated", REPLACE),
    Flaw.DATA_AFTER_END: ("data-after-end", f"{_LOST}Join tars with `tar --concatenate`, not with `cat`."),
    Flaw.COMPRESSED: ("compressed", "Decompress the shard, and index it again."),
}
_REWRITE = "Write the shard again with unique names of at most 100 bytes, and only regular files."


def claim(subject: Subject) -> Claim:
    if isinstance(subject.shard.facts, WidsShard):
        return Claim.INDEX
    if subject.head[257:262] == b"ustar":
        return Claim.CONTENT
    return Claim.NAME if _NAME.search(subject.name) else Claim.NONE


def check(subject: Subject) -> None:
    indexed = subject.shard.facts if isinstance(subject.shard.facts, WidsShard) else None
    subject.format = "tar" if indexed is None else "wids tar"
    listing = tar.scan(subject.read, subject.size)
    if listing.defect and listing.defect.flaw is Flaw.COMPRESSED and indexed is None:
        codec = listing.defect.found.partition(" ")[0]
        if codec not in unpack.CODECS:
            return subject.unchecked("a tar", f"{codec} data", "Decompress it to check it.")
        subject.format = f"{codec} tar"
        listing = _scan_packed(subject, codec)
    if defect := listing.defect:
        code, advice = _FLAWS[defect.flaw]
        subject.error(code, f"byte {defect.offset:,}", defect.expected, defect.found, advice)
    if indexed is None:
        _as_webdataset(subject, listing)
    elif not (defect and defect.flaw is Flaw.COMPRESSED):
        _as_wids(subject, listing.members, indexed.samples, whole=defect is None)
    return None


def _scan_packed(subject: Subject, codec: str) -> tar.Listing:
    """The scan needs the size, which takes a pass of its own. Its reads only ever overlap the one before."""
    counter = unpack.Cursor(unpack.unpack(codec, subject.stream()))
    counter.skip(MAX_OFFSET)
    cursor, last = unpack.Cursor(unpack.unpack(codec, subject.stream())), b""

    def read(offset: int, length: int) -> bytes:
        nonlocal last
        kept = last[len(last) - (cursor.position - offset) :] if offset < cursor.position else b""
        cursor.skip(offset - cursor.position)
        last = kept + cursor.read(length - len(kept))
        return last[:length]

    return tar.scan(read, counter.position)


def _as_webdataset(subject: Subject, listing: tar.Listing) -> None:
    for member in listing.members:
        if member.kind in (Kind.HARD_LINK, Kind.SYMBOLIC_LINK) and samples.split_name(member.name):
            advice = "Loaders skip links, so its sample lacks this field. Use `tar --dereference --hard-dereference`."
            subject.warn("skipped-member", f"member '{member.name[:300]}'", "a regular file", "a link", advice)
            break
    count = 0
    for count, sample in enumerate(samples.group(listing.members), 1):
        if (extension := sample.repeated) is not None:
            advice = "webdataset raises 'duplicate file name' here. Give each sample its own key."
            found = f"'{sample.key}.{extension}' twice"
            return subject.error("duplicate-name", f"sample {count - 1:,}", "each field once", found, advice)
    if not count and listing.defect is None:
        subject.warn("no-samples", "", "files named KEY.EXTENSION", "none", "A loader gets nothing from it.")
    return None


def _as_wids(subject: Subject, members: list[Member], expected: int, whole: bool) -> None:
    """wids has a tar reader of its own, which sees only the name field of the headers of regular files."""
    seen: set[str] = set()
    reported: set[str] = set()

    def once(code: str, member: Member, wanted: str, found: str, effect: str, fatal: bool = True) -> None:
        if code not in reported:
            reported.add(code)
            report = subject.error if fatal else subject.warn
            report(code, f"member '{member.name[:300]}'", wanted, found, f"{effect} {_REWRITE}")

    as_seen = []
    for member in members:
        if member.kind is not Kind.FILE:
            if member.kind is not Kind.DIRECTORY:
                kind = member.kind.name.lower().replace("_", " ")
                once("skipped-member", member, "a regular file", f"the kind '{kind}'", "wids skips it.", False)
            continue
        name = member.name
        if len(name) > _NAME_FIELD or not name.isascii():
            field = subject.read(member.offset - tar.BLOCK, _NAME_FIELD).strip(b"\0")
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
    count = wids.count_samples(as_seen)
    if count != expected:
        effect = "fails with 'list index out of range'" if count < expected else "silently skips the rest"
        cure = "Correct nsamples, or index the shard again." if whole else REPLACE
        subject.error("wrong-count", "", f"{expected:,} samples, as nsamples says", count, f"wids {effect}. {cure}")
