"""What the other columns of a list's row say of its file: its digests and its size. No I/O."""

import base64
import contextlib
import re
from collections.abc import Iterable
from functools import lru_cache

from rangefetch.digests import Digest
from rangefetch.errors import Invalid, printable

_DIGITS = {
    "md5": 32,
    "sha1": 40,
    "sha224": 56,
    "sha256": 64,
    "sha384": 96,
    "sha512": 128,
    "crc32c": 8,
    "crc32": 8,
    "crc64nvme": 16,
    "xxh32": 8,
    "xxh64": 16,
    "xxh3_64": 16,
    "xxh3_128": 32,
    "blake2b": 128,
    "blake2s": 64,
    "blake3": 64,
    "sha3_256": 64,
    "sha3_512": 128,
}
"""In hexadecimal. A value whose algorithm is not named has the first of these that has its length."""
_SPELLINGS = {name.replace("_", ""): name for name in _DIGITS} | {"xxh128": "xxh3_128", "blake2": "blake2b"}
_ALGORITHM = re.compile("|".join(_SPELLINGS))
_TAGGED = re.compile(r"((?:md5|sha|crc|xxh|blake)[\w-]*?)[:=-]([A-Za-z0-9+/]{6,}=*)", re.IGNORECASE)
_HEX = re.compile(r"[0-9a-fA-F]+")
_SOME_DIGEST = re.compile(r"(file|content|shard)?(checksum|hash|digest)(value)?")
_OF_SOMETHING_ELSE = re.compile(r"uncompressed|original|source|parent|tokenizer|config|^url.")
_IDENTIFIER = re.compile(r"(id|key|etag|commit|revision|version)$")
_SIZE = re.compile(r"(file|object|shard|total)?(size|bytes|size(in)?bytes|bytesize)|n(um)?bytes|contentlength")
_WHOLE_NUMBER = re.compile(r"[0-9]{1,19}|[0-9]{1,3}(,[0-9]{3}){1,5}")
_SHORTEST_UNNAMED, _SHORTEST_NO_IDENTIFIER = 32, 56
_EMPTY = ("", "-", "na", "n/a", "nan", "none", "null")

Cells = Iterable[tuple[str, str]]
"""Each column's name, which is empty if there is no header, and its value."""


@lru_cache(maxsize=256)
def simple(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


def digests(cells: Cells) -> tuple[Digest, ...]:
    given = ((name, value) for name, value in cells if value.lower() not in _EMPTY)
    found = (_digest(name, value) for name, value in given if not _OF_SOMETHING_ELSE.search(simple(name)))
    return tuple(filter(None, found))


def sizes(cells: Cells) -> tuple[int, ...]:
    """Empty unless a column gives a number of bytes. `1.2 GB` is not exact, so it does not count."""
    given = [value for name, value in cells if _SIZE.fullmatch(simple(name)) and _WHOLE_NUMBER.fullmatch(value)]
    return tuple(int(value.replace(",", "")) for value in given)


def _digest(name: str, value: str) -> Digest | None:
    label = simple(name)
    if (tagged := _TAGGED.fullmatch(value)) and simple(tagged[1]) in _SPELLINGS:
        label, value = simple(tagged[1]), tagged[2]
    if named := _ALGORITHM.search(label):
        digits = _DIGITS[algorithm := _SPELLINGS[named[0]]]
        for form in (value.lower(), _from_base64(value)):
            if len(form) == digits and _HEX.fullmatch(form):
                return algorithm, form
        raise Invalid(f"its {printable(name or algorithm, 40)} is not {digits} hexadecimal digits")
    is_digest = _SOME_DIGEST.fullmatch(label) is not None
    form = value.lower() if _HEX.fullmatch(value) else _from_base64(value) if is_digest else ""
    shortest = _SHORTEST_NO_IDENTIFIER if _IDENTIFIER.search(label) else _SHORTEST_UNNAMED
    if len(form) >= shortest and len(form) in _DIGITS.values():
        return next(algorithm for algorithm, digits in _DIGITS.items() if digits == len(form)), form
    if is_digest:
        raise Invalid(
            f"its {printable(name, 40)} could be of several kinds. "
            "Name the column after its algorithm, such as crc32c or xxh64, or remove it"
        )
    return None


def _from_base64(value: str) -> str:
    with contextlib.suppress(ValueError):
        return base64.b64decode(value, validate=True).hex()
    return ""
