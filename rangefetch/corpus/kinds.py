"""Telling a list, an index or a config from data, by its first bytes. Nothing here does I/O.

A name only breaks ties: a damaged shard can hold anything, such as one line of an error message.
"""

import codecs
import enum
import json
import re
from collections.abc import Iterator

from rangefetch.errors import Invalid
from rangefetch.formats import levanter, mix
from rangefetch.ranges import PAGE

HEAD = PAGE
"""How much of a file decides its kind. Asking a remote file's size fetches this much anyway."""

MAX_DOCUMENT = 256 << 20
MAX_CONFIG = 32 << 20

INDEX_NAMES = ("index.json", levanter.LEDGER)

_DATA_NAME = re.compile(
    r"\.(np[yz]|tar|t?gz|bz2|xz|zstd?|br|snappy|zip|bin|idx|mds|parquet|arrow|jsonl|pt|h5|tfrecords?)$", re.I
)
_LIST_NAMES = (".txt", ".lst", ".list", ".csv", ".yaml", ".yml")
_CONTROL = re.compile(r"[\x00-\x08\x0e-\x19\x1b-\x1f]")
_INDEX_KEY = re.compile(
    r'"(wids_version|total_num_rows|shard_rows|finished_shards)"\s*:|"(shardlist|shards|chunks|datasets)"\s*:\s*\['
)
_CONFIG_KEY = re.compile(r"""^ *["']?(run_name|model|data|evaluators|save_folder)["']?\s*:(\s|$)""", re.M)
_URL = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*://\S|pipe:")
_DRESSED_URL = re.compile(r"""([-*\u2022]|\d+[.):]?|(wget|curl)( +-\S+)*)\s+["']?(https?|s3|hf)://\S+""")
_PATH = re.compile(r"""[^\s"<>|=;]*(/[^\s"<>|;]*|\.[A-Za-z]\w*)|[^"<>|;:]*\.(npy|tar|bin)""")
_INVISIBLE = " \t\u00a0\u200b\ufeff\x1a"
_QUOTES = {'"': '"', "'": "'", "\u201c": "\u201d", "\u2018": "\u2019"}
_COMMENT = re.compile(r"(^|\s)#.*")
_BOMS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


class Kind(enum.Enum):
    DATA = enum.auto()
    JSON = enum.auto()
    YAML = enum.auto()
    MIX = enum.auto()
    LIST = enum.auto()


def named_as_data(name: str) -> bool:
    return _DATA_NAME.search(name) is not None


def decode(data: bytes) -> str:
    """UTF-8, or what a byte-order mark says. Bytes that are not UTF-8 survive, as they do in file names."""
    for mark, encoding in _BOMS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    return data.decode("utf-8-sig", "surrogateescape")


def lines(text: str) -> Iterator[tuple[int, str]]:
    """Each line that says something, with its number, and without its comment, padding and quotes."""
    for number, line in enumerate(re.split(r"\r{0,4}\n|\r", text), 1):
        if "#" in line:
            line = _COMMENT.sub("", line)
        line = line.strip(_INVISIBLE).rstrip(",;" + _INVISIBLE)
        if len(line) > 1 and _QUOTES.get(line[0]) == line[-1] and line[0] not in line[1:-1]:
            line = line[1:-1].strip(_INVISIBLE)
        if line:
            yield number, line


def is_url(line: str) -> bool:
    return _URL.match(line) is not None


def names_a_shard(text: str) -> bool:
    return is_url(text) or named_as_data(text)


def tell(head: bytes, size: int, name: str) -> Kind:
    """The kind of a file of `size` bytes that starts with `head`. JSON may yet turn out to be data."""
    text = decode(head)
    start = text.lstrip()
    if start.startswith(("<", "version https://git-lfs")):
        return Kind.DATA
    if name in INDEX_NAMES:
        return Kind.JSON
    said = [line for _, line in lines(text)]
    if size > len(head) and len(said) > 1:
        said.pop()  # It may be cut short.
    if _CONTROL.search(text):
        # A stray control character further down is a bad line, and no reason to take a list for data.
        first = "" if not said or named_as_data(name) or _CONTROL.search(said[0]) else said[0]
        return Kind.MIX if mix.is_line(first) else Kind.LIST if is_url(first) else Kind.DATA
    if re.match(r"\{\s*([\"'}]|//|/\*|$)|\[\s*(\"|\]\s*$)", start):
        return Kind.JSON if _may_be_index(start, size, name) else Kind.DATA
    if named_as_data(name):
        return Kind.LIST if said and all(is_url(line) and " " not in line for line in said) else Kind.DATA
    if _CONFIG_KEY.search(text) and size <= MAX_CONFIG:
        return Kind.YAML
    if name.lower().endswith(".json") and (not said or _INDEX_KEY.search(text)):
        return Kind.JSON
    is_yaml = name.lower().endswith((".yaml", ".yml")) and size <= MAX_CONFIG
    if not said and is_yaml and size > len(head):
        return Kind.YAML
    if not said:
        return Kind.LIST if text or name.lower().endswith(_LIST_NAMES) else Kind.DATA
    if 2 * sum(_DRESSED_URL.fullmatch(line) is not None for line in said) >= len(said):
        return Kind.LIST  # Its first line will be refused, which is better than copying it as a shard.
    if any(mix.SLOT in line for line in said[:3]) or 2 * sum(map(mix.is_line, said)) >= len(said):
        return Kind.MIX
    if is_yaml and not is_url(said[0]):
        return Kind.YAML
    placed = sum(is_url(line) or (len(line) < 1024 and _PATH.fullmatch(line) is not None) for line in said)
    listed = 2 * placed >= len(said) or is_url(said[0]) or (len(said) < 10 and any(map(is_url, said)))
    return Kind.LIST if listed else Kind.DATA


def _may_be_index(start: str, size: int, name: str) -> bool:
    first, _, rest = start.partition("\n")
    if first.rstrip().endswith("}") and rest.lstrip().startswith("{"):
        return False  # JSON Lines.
    if _INDEX_KEY.search(start) or ((entry := re.match(r'\[\s*"([^"]*)', start)) and names_a_shard(entry[1])):
        return True
    return not named_as_data(name) and (size <= HEAD or '"run_name"' in start)


def claims_to_be_index(text: str, name: str) -> bool:
    """Whether JSON that cannot be used should be an error, and not be taken for data."""
    if name in INDEX_NAMES or not text.strip():
        return True
    return not named_as_data(name) and _INDEX_KEY.search(text, 0, HEAD) is not None


def parse_json(text: str) -> object:
    try:
        return json.loads(text.rstrip(_INVISIBLE + "\r\n"))
    except json.JSONDecodeError as error:
        cut = " The file seems to be cut short." if error.pos >= len(text.rstrip()) or "Unterm" in error.msg else ""
        raise Invalid(f"line {error.lineno}, column {error.colno} is not valid JSON ({error.msg}).{cut}") from None
    except (ValueError, RecursionError):
        raise Invalid("its JSON nests too deeply or holds too long a number") from None
