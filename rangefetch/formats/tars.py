"""WebDataset tars, plain or compressed."""

import re
from collections import Counter

from rangefetch import sniff
from rangefetch.check.file import CheckedFile
from rangefetch.check.findings import REPLACE
from rangefetch.check.format import Format
from rangefetch.check.unpack import CODECS, ForwardReader, unpack
from rangefetch.corpus.format import Claim
from rangefetch.parsers import samples, tar
from rangefetch.parsers.tar import Defect, Flaw, Kind
from rangefetch.ranges import MAX_OFFSET

_NAME = re.compile(r"\.(tar(\.\w{2,4})?|tgz)$")
_LOST = "Loaders stop here without an error, and whatever followed is lost. "
_FLAWS = {
    Flaw.BAD_HEADER: ("bad-header", REPLACE),
    Flaw.TRUNCATED: ("truncated", REPLACE),
    Flaw.NO_END_MARKER: ("truncated", f"It was cut between members, or never closed. {_LOST}{REPLACE}"),
    Flaw.HALF_END_MARKER: ("truncated", REPLACE),
    Flaw.DATA_AFTER_END: ("data-after-end", f"{_LOST}Join tars with `tar --concatenate`, not with `cat`."),
    Flaw.COMPRESSED: ("compressed", "Decompress the shard, and index it again."),
}


def _claim(file: CheckedFile) -> Claim:
    if file.head[257:262] == b"ustar":
        return Claim.CONTENT
    return Claim.NAME if _NAME.search(file.name) else Claim.NONE


def _check(file: CheckedFile) -> None:
    file.format = "tar"
    listing = tar.scan(file.read, file.size)
    if listing.defect and listing.defect.flaw is Flaw.COMPRESSED and (codec := sniff.compression(file.head)):
        if codec not in CODECS:
            return file.unchecked("a tar", f"{codec} data", "Decompress it to check it.")
        file.format = f"{codec} tar"
        listing = _scan_packed(file, codec)
    if listing.defect:
        report_defect(file, listing.defect)
    return _check_samples(file, listing)


def report_defect(file: CheckedFile, defect: Defect) -> None:
    code, advice = _FLAWS[defect.flaw]
    file.error(code, f"byte {defect.offset:,}", defect.expected, defect.found, advice)


def _scan_packed(file: CheckedFile, codec: str) -> tar.Listing:
    """The scan needs the size, which takes a pass of its own. A read can overlap only the one before it."""
    counter = ForwardReader(unpack(codec, file.stream()))
    counter.skip(MAX_OFFSET)
    reader, last = ForwardReader(unpack(codec, file.stream())), b""

    def read(offset: int, length: int) -> bytes:
        nonlocal last
        kept = last[len(last) - (reader.position - offset) :] if offset < reader.position else b""
        reader.skip(offset - reader.position)
        last = kept + reader.read(length - len(kept))
        return last[:length]

    return tar.scan(read, counter.position)


def _check_samples(file: CheckedFile, listing: tar.Listing) -> None:
    for member in listing.members:
        if member.kind in (Kind.HARD_LINK, Kind.SYMBOLIC_LINK) and samples.split_name(member.name):
            advice = "Loaders skip links, so its sample lacks this field. Use `tar --dereference --hard-dereference`."
            file.warn("skipped-member", f"member '{member.name[:300]}'", "a regular file", "a link", advice)
            break
    if sparse := next((member for member in listing.members if member.kind is Kind.SPARSE), None):
        advice = "TarDataset and wids cannot read it. Write the tar without --sparse."
        file.warn("sparse-member", f"member '{sparse.name[:300]}'", "a regular file", "a sparse one", advice)
    found = list(samples.group(listing.members))
    file.sample_count = len(found)
    for number, sample in enumerate(found):
        if (extension := sample.repeated) is not None:
            advice = "webdataset raises 'duplicate file name' here. Give each sample its own key."
            return file.error(
                "duplicate-name", f"sample {number:,}", "each field once", f"'{sample.key}.{extension}' twice", advice
            )
    if not found and listing.defect is None:
        file.warn("no-samples", "", "files named KEY.EXTENSION", "none", "A loader gets nothing from it.")
    if file.shard.samples not in (None, len(found)):
        file.warn(
            "wrong-count",
            "",
            f"{file.shard.samples:,} samples, as its lock says",
            len(found),
            "Lock it again, with --checksums.",
        )
    return check_grouping(file, found[:-1] if listing.defect else found)


def check_grouping(file: CheckedFile, found: list[samples.Sample]) -> None:
    """A sample's files must be adjacent, and it should have the fields that most have."""
    seen: dict[str, int] = {}
    for number, sample in enumerate(found):
        if (first := seen.setdefault(sample.key, number)) != number:
            again = f"the key '{sample.key[:300]}' again, after sample {first:,}"
            advice = "Loaders take each run of a key for a sample of its own. Write the tar with `tar --sort=name`."
            return file.warn("scattered", f"sample {number:,}", "each sample's files together", again, advice)
    counts = Counter(extension for sample in found for extension in dict(sample.fields))
    for extension, count in counts.items():
        if len(found) / 2 <= count < len(found) and count > 1:
            first = next(number for number, sample in enumerate(found) if extension not in dict(sample.fields))
            lacking = (
                f"that {len(found) - count:,} of {len(found):,} lack it, the first being '{found[first].key[:300]}'"
            )
            advice = "A loader that asks for that field fails there, or drops the sample."
            file.warn("missing-field", f"sample {first:,}", f"a '{extension[:100]}' in every sample", lacking, advice)
    return None


FORMAT = Format(claim=_claim, check=_check, checks="tar headers and samples")
