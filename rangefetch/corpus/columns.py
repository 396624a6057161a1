"""What the other columns of a list's row say of its file: its digests, its size and its name. No I/O."""

import base64
import contextlib
import re
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from rangefetch.corpus import locations
from rangefetch.digests import Digest
from rangefetch.errors import Invalid, printable

FILE_NAMES = {
    *("url", "urls", "uri", "link", "href"),
    *("path", "paths", "filepath", "file", "files", "filename", "shard", "shards", "location"),
}
"""What the column that names the files is called."""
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
"""In hexadecimal."""
BY_LENGTH = {digits: name for name, digits in reversed(_DIGITS.items()) if digits >= _DIGITS["md5"]}
"""The usual algorithm for a value whose algorithm is not named."""
_SPELLINGS = {name.replace("_", ""): name for name in _DIGITS} | {"xxh128": "xxh3_128", "blake2": "blake2b"}
_ALGORITHM = re.compile("|".join(_SPELLINGS))
_TAGGED = re.compile(r"((?:md5|sha|crc|xxh|blake)[\w-]*?)[:=-]([A-Za-z0-9+/]{8,}=*)", re.IGNORECASE)
_HEX = re.compile(r"[0-9a-fA-F]+")
_SOME_DIGEST = re.compile("checksum|hash|digest|integrity")
_OTHER_FAMILY = re.compile(r"crc|adler|xxh|keccak|blake|sha3(?!84)")
_NAMES_THE_ALGORITHM = re.compile(r"(checksum|hash|digest)?(algo(rithm)?)|(checksum|hash|digest)(type|kind)")
_NO_DIGEST = re.compile(r"|-|n/?a|nan|none|null|true|false|yes|no|[01]|.*(://|\.[a-z]).*", re.IGNORECASE)
_OF_SOMETHING_ELSE = {"uncompressed", "original", "source", "parent", "tokenizer", "config"}
_IDENTIFIER = re.compile(r"(id|key|etag|commit|revision|version|run)$|^git")
_OF_THE_FILE = "(file|object|content|total|compressed)?"
_BYTES = re.compile(rf"({_OF_THE_FILE}|shard)((size|length)?(in)?bytes|sizeb|n(um)?bytes|byte(size|count))")
_SIZE = re.compile(rf"{_OF_THE_FILE}size|(file|content)length")
_WHOLE_NUMBER = re.compile(r"(\d{1,19})(\.0)?|(\d{1,3}(([,_'\s]\d{3}){1,5}|(\.\d{3}){2,5}))")
_NAME = re.compile(r"filename|out|saveas|dest(ination)?|(output|dest(ination)?|target|local)(path|name|file(name)?)")
_MAY_BE_NAME = re.compile(r"|name|key|output|target|file|(file|rel(ative)?)?path")
_FILE_NAME = re.compile(r"(?![/~]|.*\.\./)[^:]*(\.[A-Za-z]\w{0,11})")
_SHORTEST_UNNAMED, _SHORTEST_NO_IDENTIFIER = 32, 56

Cells = Sequence[tuple[str, str]]
"""Each column's name, which is empty if there is no header, and its value."""


class Found(NamedTuple):
    column: str
    digest: Digest
    guessed: bool
    """Whether only the value's form suggests that it is a digest."""


@lru_cache(maxsize=256)
def simple(name: str) -> str:
    return re.sub(r"[^a-z0-9]", "", name.lower())


@lru_cache(maxsize=256)
def _words(name: str) -> frozenset[str]:
    return frozenset(word.lower() for word in re.findall(r"[A-Z]?[a-z]+|[A-Z]+(?![a-z])", name))


def digests(cells: Cells, file_column: str) -> list[Found]:
    """`source_md5` is about another file, unless the file's own column is called `source_url` or the like."""
    others = _OF_SOMETHING_ELSE - _words(file_column)
    kinds = {name: simple(value) for name, value in cells if _NAMES_THE_ALGORITHM.fullmatch(simple(name))}
    given = ((name, value) for name, value in cells if name not in kinds and not _NO_DIGEST.fullmatch(value))
    kind = next(iter(kinds.values()), "")
    return [one for name, value in given if others.isdisjoint(_words(name)) and (one := _digest(name, value, kind))]


def size_cells(cells: Cells) -> Cells:
    """A column of bytes comes first, since a `size` beside it may count samples."""
    return [cell for pattern in (_BYTES, _SIZE) for cell in cells if pattern.fullmatch(simple(cell[0])) and cell[1]]


def sizes(of_size: Cells) -> tuple[int, ...]:
    """Empty unless one of the `size_cells` gives a number of bytes. `1.2 GB` is not exact, so it does not count."""
    numbers = filter(None, (_WHOLE_NUMBER.fullmatch(value) for _, value in of_size))
    return next(((int(re.sub(r"\D", "", number[1] or number[3])),) for number in numbers), ())


def file_name(cells: Cells, url: str) -> str:
    """What the row calls the file at `url`, or "". A column such as `name` may as well hold a title or a label."""
    if not locations.is_remote(url):
        return ""
    for name, value in cells:
        if value and _NAME.fullmatch(simple(name)) and not locations.is_url(value):
            return value
    for name, value in cells:
        found = _FILE_NAME.fullmatch(value) if _MAY_BE_NAME.fullmatch(simple(name)) else None
        own = locations.base_name(url) if found else ""
        if found and (own.endswith(found[1]) or "." not in own or locations.names_no_file(url)):
            return value
    return ""


def _digest(name: str, value: str, kind: str) -> Found | None:
    label = simple(name)
    is_digest = _SOME_DIGEST.search(label) is not None
    if (tagged := _TAGGED.fullmatch(value)) and simple(tagged[1]) in _SPELLINGS and not tagged[2].isalpha():
        label, value = simple(tagged[1]), tagged[2]
    elif is_digest and not _ALGORITHM.search(label):
        label += kind
    value = value.removeprefix("0x")
    if named := _ALGORITHM.search(label):
        digits = _DIGITS[algorithm := _SPELLINGS[named[0]]]
        for form in (value.lower(), _from_base64(value)):
            if len(form) == digits and _HEX.fullmatch(form):
                return Found(name, (algorithm, form), guessed=False)
        raise Invalid(f"its {printable(name or algorithm, 40)} is not {digits} hexadecimal digits")
    form = value.lower() if _HEX.fullmatch(value) else _from_base64(value) if is_digest else ""
    shortest = _SHORTEST_NO_IDENTIFIER if _IDENTIFIER.search(label) else _SHORTEST_UNNAMED
    of_other_family = _OTHER_FAMILY.search(label) is not None
    if len(form) >= shortest and len(form) in BY_LENGTH and not of_other_family:
        return Found(name, (BY_LENGTH[len(form)], form), guessed=not is_digest)
    if _SOME_DIGEST.fullmatch(simple(name)) or (form and (of_other_family or is_digest)):
        raise Invalid(
            f"its {printable(name, 40)} could be from several algorithms. "
            "Name the column after its algorithm, such as crc32c or xxh64, or remove it"
        )
    return None


def _from_base64(value: str) -> str:
    with contextlib.suppress(ValueError):
        return base64.b64decode(value, validate=True).hex()
    return ""
