"""WebDataset tars, plain or compressed."""

import re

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
    count = 0
    for count, sample in enumerate(samples.group(listing.members), 1):
        if (extension := sample.repeated) is not None:
            advice = "webdataset raises 'duplicate file name' here. Give each sample its own key."
            found = f"'{sample.key}.{extension}' twice"
            return file.error("duplicate-name", f"sample {count - 1:,}", "each field once", found, advice)
    if not count and listing.defect is None:
        file.warn("no-samples", "", "files named KEY.EXTENSION", "none", "A loader gets nothing from it.")
    return None


FORMAT = Format(claim=_claim, check=_check)
