"""What `sha256sum`, `md5sum` and their kin print, in the GNU form and the BSD form. Names are literal."""

import re

from rangefetch.corpus import lists, locations
from rangefetch.corpus.builder import require_room_for
from rangefetch.corpus.columns import BY_LENGTH
from rangefetch.corpus.first_page import FirstPage, named_as_data
from rangefetch.corpus.format import Claim, Document, DocumentFormat
from rangefetch.corpus.shards import Shard
from rangefetch.corpus.text import at_line, lines
from rangefetch.decoding import lines_of, most_lines
from rangefetch.errors import Invalid
from rangefetch.urls import redact

_GNU = re.compile(r"(?P<escaped>\\?)(?P<digest>[0-9a-fA-F]{32,128})(?: [ *]|[ \t])(?P<name>.+)")
_PLAINLY_GNU = re.compile(
    r"\\?[0-9a-fA-F]{32,128} [ *](\S*/\S*|.*\.\w+)"
)  # Other files begin their lines with ids too.
_BSD = re.compile(r"(?P<escaped>\\?)(?P<tag>[\w-]+) ?\((?P<name>.+)\) ?= (?P<digest>[0-9a-fA-F]{32,128})")
_BY_NAME = {
    r"\bb2(sums?)?\b|blake2": "blake2b",
    r"\bb3(sums?)?\b|blake3": "blake3",
    r"sha3\b": "sha3",
    "xxh": "xxh3_128",
}
_ESCAPES = {"n": "\n", "r": "\r"}


def _match(line: str) -> re.Match[str] | None:
    return _GNU.fullmatch(line) or _BSD.fullmatch(line)


def _recognise(page: FirstPage) -> Claim:
    first = [line.strip() for line in page.text.splitlines()[:20] if line.strip() and not line.startswith("#")]
    by_name = re.search(r"sums?\b|md5|sha[0-9]", page.name, re.IGNORECASE) is not None
    found = sum(
        bool(_match(line) if by_name else _BSD.fullmatch(line) or _PLAINLY_GNU.fullmatch(line)) for line in first
    )
    listed = page.plain and not named_as_data(page.name) and 2 * found >= max(len(first), 1)
    return Claim.CERTAIN if listed else Claim.NONE


def _algorithm(match: re.Match[str], file_name: str) -> str:
    """Several have the same length, so a tag or the file's name decides first."""
    label = (match.groupdict().get("tag") or file_name).lower()
    named = next((algorithm for pattern, algorithm in _BY_NAME.items() if re.search(pattern, label)), None)
    if not (algorithm := named or BY_LENGTH.get(len(match["digest"]))):
        raise Invalid(f"no known kind of digest has {len(match['digest'])} digits")
    return f"sha3_{4 * len(match['digest'])}" if algorithm == "sha3" else algorithm


def _read(document: Document) -> None:
    source = document.location
    require_room_for(lines(document.text), most_lines(document.text))
    for number, line in enumerate(lines_of(document.text), 1):
        if not (line := line.strip()) or line.startswith("#"):
            continue
        with at_line(number):
            if (match := _match(line)) is None:
                raise Invalid(f"'{redact(line[:200])}' is not a digest and a name. Start the line with # to skip it.")
            name = (
                re.sub(r"\\(.)", lambda found: _ESCAPES.get(found[1], found[1]), match["name"])
                if match["escaped"]
                else match["name"]
            )
            location = lists.literal_location(name, document)
            if locations.identity(location) != locations.identity(source):  # `sha256sum * >SHA256SUMS` lists itself.
                digest = _algorithm(match, document.name), match["digest"].lower()
                document.builder.add([Shard(location, digests=(digest,), source=source)])


FORMAT = DocumentFormat(recognise=_recognise, read=_read)
