"""Lists with more than a name on each line: CSV, TSV and JSON lines. Documents that merely have a URL are data."""

import csv
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import filterfalse, islice
from typing import NamedTuple

from rangefetch.corpus import lists
from rangefetch.corpus.builder import require_room_for
from rangefetch.corpus.columns import FILE_NAMES, digests, file_name, simple, size_cells, sizes
from rangefetch.corpus.first_page import FirstPage, named_as_data
from rangefetch.corpus.format import Claim, Document, DocumentFormat
from rangefetch.corpus.locations import is_url
from rangefetch.corpus.text import BadLine, at_line
from rangefetch.decoding import lines_of, most_lines
from rangefetch.errors import Invalid, printable
from rangefetch.ranges import PAGE

_SEPARATOR = re.compile(r"([\t,;|])")
_COMMENT = re.compile(r"\s*(#(?![0-9]+\s*([\t,;|]|$))|```)")
_QUOTED_OR_BRACED = re.compile(r'"[^"]*"|\{[^{}]*\}')
TEXT_NAMES = {"text", "content", "caption", "body", "html", "messages", "conversations", "prompt", "sentence"}
_REMARK_NAMES = {"description", "note", "notes", "comment"}
_SAMPLE_NAME = re.compile(r"(/[^./]*|\.(jpe?g|png|webp|gif|wav|mp[34]|flac|ogg|html?|php|pdf))$", re.IGNORECASE)
_NUMBER = re.compile(r"[-+.,0-9]*(e[-+][0-9]+)?|[0-9a-fA-F]{32,}")
_BETWEEN_RECORDS = re.compile(r"(?:[\s,\[\]]|(?:#|//|```)[^\r\n]*)*")
_SAMPLE = 50
_MOST_TITLE_ROWS = 5
_PROSE_WORDS = 12
_NESTED = "{...}"

Row = tuple[int, Sequence[str]]


class _Table(NamedTuple):
    separator: str
    names: Sequence[str]
    """Empty if it has no header."""
    first: int
    """The number of the line on which its first row of data ends."""
    typical: Sequence[str]
    """The first of the rows that have the most names of files."""
    sample: list[Sequence[str]]


def _is_location(value: str) -> bool:
    return is_url(value) or named_as_data(value) or re.fullmatch(r"\S*/\S*\.[A-Za-z]\w*", value) is not None


def _is_header(row: Sequence[str]) -> bool:
    named = not FILE_NAMES.isdisjoint(map(simple, row))
    return named and len(row) > 1 and not any(map(_is_location, row))


def _start(rows: list[Sequence[str]]) -> tuple[Sequence[str], int] | None:
    """The header, if any, and the place of the first row of data. Only title rows may come before them."""
    at = next((at for at, row in enumerate(rows[: _MOST_TITLE_ROWS + 2]) if any(map(_is_location, row))), None)
    if at is None:
        return None
    width = len(rows[at])
    if (header := next((n for n, row in enumerate(rows[:at]) if _is_header(row)), None)) is not None:
        return (rows[header], header + 1) if len(rows[header]) == width else None
    while at and len(rows[at - 1]) == width and any(cell and _NUMBER.fullmatch(cell) for cell in rows[at - 1]):
        at -= 1
    return rows[at - 1] if at and len(rows[at - 1]) == width else (), at


def _rows(text: str, separator: str) -> Iterator[Row]:
    reader = csv.reader(lines_of(text), delimiter=separator, skipinitialspace=True)
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            commented = cells and _COMMENT.match(cells[0]) and not _is_header(cells)
            if any(cells) and not commented:
                yield reader.line_num, cells
    except csv.Error as error:
        raise BadLine(f"line {reader.line_num} is not valid CSV: {printable(str(error))}") from None


def _separator(text: str) -> str | None:
    """The character beside the first name of a file.

    If that name begins its line, a later tab wins, unless a header has the other character.
    """
    earlier: list[str] = []
    for line in filterfalse(_COMMENT.match, text[:PAGE].splitlines()):
        parts = _SEPARATOR.split(_QUOTED_OR_BRACED.sub(lambda found: _SEPARATOR.sub("", found[0]), line))
        at = next((at for at, part in enumerate(parts) if _is_location(part.strip(' "'))), None)
        if at is not None and len(parts) > 1:
            has_tabs = "\t" in line.strip() and not any(_is_header(one.split(parts[1])) for one in earlier)
            return parts[at - 1] if at else "\t" if has_tabs else parts[1]
        earlier.append(line)
    return None


def _find(text: str, name: str, whole: bool) -> _Table | None:
    """None unless the text has a header, or rows of two or more columns."""
    if (separator := _separator(text)) is None:
        return None
    rows = list(islice(_rows(text, separator), _SAMPLE + 1))
    rows = rows if whole or len(rows) < 3 else rows[:-1]
    if (start := _start([row for _, row in rows])) is None:
        return None
    names, at = start
    sample = [row for _, row in rows[at:]]
    typical = max(sample, key=lambda row: sum(map(_is_location, row[: len(sample[0])])))
    # A pattern or a query may hold a separator, so a list of those must not pass for a table.
    plausible = names or separator == "\t" or (name.endswith((".csv", ".tsv")) and not re.search("[{?]", text[:2000]))
    fitting = sum(len(row) == len(typical) for row in sample)
    if plausible and sum(map(bool, names or typical)) > 1 and 2 * fitting >= len(sample):
        return _Table(separator, names, rows[at][0], typical, sample)
    return None


def _candidates(names: Sequence[str], first: Sequence[str]) -> list[int]:
    """The columns that may name the files, judged by one row. There should be just one such column."""
    plain = [simple(name) for name in names] or [""] * len(first)
    with_urls = [at for at, value in enumerate(first) if is_url(value)]
    named = [at for at, name in enumerate(plain) if name in FILE_NAMES and _is_location(first[at])]
    shards = [at for at, value in enumerate(first) if named_as_data(value.partition("?")[0])]
    for some, others in ((named, with_urls), (shards, with_urls), (named, named), (with_urls, with_urls)):
        if found := [at for at in some if at in others]:
            return found
    return shards


def _is_text(name: str, cell: str) -> bool:
    return (cell == _NESTED or len(cell.split()) > _PROSE_WORDS) and simple(name) not in _REMARK_NAMES


def _holds_samples(names: Sequence[str], rows: Sequence[Sequence[str]], column: int) -> bool:
    """Whether the rows are plainly the data: they have a column of text, or describe something other than shards."""
    if any(re.split("[^a-z]", name.lower())[-1] in TEXT_NAMES for at, name in enumerate(names) if at != column):
        return True
    targets = [
        file_name(_other_cells(names, row, column), row[column]) or row[column].partition("?")[0]
        for row in rows
        if len(row) > column
    ]
    if not names and 2 * len(set(targets)) <= len(targets):  # Each row is about one part of the same file.
        return True
    cells = [cell for row in rows for cell in _other_cells(names, row, column)]
    if all(map(_SAMPLE_NAME.search, targets)):
        return any(simple(name) == "label" or not _NUMBER.fullmatch(cell) for name, cell in cells)
    return not any(map(named_as_data, targets)) and any(_is_text(*cell) for cell in cells)


def _other_cells(names: Sequence[str], row: Sequence[str], column: int) -> list[tuple[str, str]]:
    return [cell for at, cell in enumerate(zip(names or [""] * len(row), row, strict=False)) if at != column]


def _only(candidates: list[int], names: Sequence[str]) -> int:
    if len(candidates) != 1:
        which = " and ".join(f"'{printable(names[at], 40)}'" if names else f"column {at + 1}" for at in candidates)
        raise Invalid(f"both {which} could name the files. Keep one of them" if which else "it names no file")
    return candidates[0]


def _add(entries: lists.Entries, names: Sequence[str], row: Sequence[str], column: int) -> None:
    cells = _other_cells(names, row, column)
    if (name := next((name for name, cell in cells if _is_text(name, cell)), None)) is not None:
        raise Invalid(
            f"it names a file, but '{printable(name, 40) or 'a column'}' holds text, so this could be a list or data. "
            "For a list, remove that column or call it notes. For data, name this file in a list."
        )
    entry, found = row[column].strip(), digests(cells, names[column] if names else "")
    found = [one for one in found if not (one.guessed and re.search("[{*]", entry))]  # A pattern has no digest.
    for one in found:
        if one.guessed and one.column:
            entries.say_once(
                f"the column '{printable(one.column, 40)}' is taken for each file's {one.digest[0]}. "
                "If it is not that, remove it."
            )
    if not (size := sizes(given := size_cells(cells))) and given:
        entries.say_once(
            f"the column '{printable(given[0][0], 40)}' is ignored in rows where it is not a whole number of bytes."
        )
    entries.add(entry, tuple(one.digest for one in found), size, file_name(cells, entry))


def _recognise_table(page: FirstPage) -> Claim:
    try:
        table = _find(page.text, page.name.lower(), page.whole) if page.plain and not named_as_data(page.name) else None
    except Invalid:
        return Claim.NONE
    if table is None or not (columns := _candidates(table.names, table.typical)):
        return Claim.NONE
    if _holds_samples(table.names, table.sample, columns[0]):
        return Claim.NONE
    is_mix = list(map(simple, table.names)) in ([], ["label", "path"]) and not any(map(is_url, table.typical))
    return Claim.GUESS if is_mix or "{TOKENIZER}" in page.text else Claim.CONTENT


def _read_table(document: Document) -> None:
    table = _find(document.text, document.name.lower(), whole=True)
    if table is None:
        raise Invalid("its lines do not have the same number of columns")
    with at_line(table.first):
        column = _only(_candidates(table.names, table.typical), table.names)
    entries, width = lists.Entries(document, is_url(table.typical[column])), len(table.typical)

    def rows() -> Iterator[Row]:
        found = _rows(document.text, table.separator)
        return ((number, row) for number, row in found if number >= table.first and row != table.names)

    require_room_for(rows(), most_lines(document.text))
    for number, row in rows():
        with at_line(number):
            if len(row) <= column or not row[column] or any(row[width:]):
                raise Invalid(f"expected {width} columns, with a file in number {column + 1}")
            _add(entries, table.names, row, column)


def _records(text: str) -> Iterator[tuple[int, dict[str, str]]]:
    """Of JSON lines or a JSON array: each object's line, and the object with every value as text."""
    decoder, position, number = json.JSONDecoder(), 0, 1
    while (gap := _BETWEEN_RECORDS.match(text, position)) and gap.end() < len(text):
        number += text.count("\n", position, gap.end())
        try:
            record, position = decoder.raw_decode(text, gap.end())
        except (ValueError, RecursionError):
            record = None
        if not isinstance(record, dict):
            raise BadLine(f"line {number}: it is not a JSON object")
        yield number, {name: _as_text(value) for name, value in record.items()}
        number += text.count("\n", gap.end(), position)
    if text.lstrip().startswith("[") and not text.rstrip().endswith("]"):
        raise BadLine(f"line {number}: the array has no end. The file seems to be cut short")


def _as_text(value: object) -> str:
    """Short lists of numbers, such as a shape, are nothing. Other nested values may be a sample's contents."""
    if isinstance(value, dict) or (
        isinstance(value, list) and (len(value) > 8 or any(type(one) is not int for one in value))
    ):
        return _NESTED
    return str(value) if type(value) in (str, int, float) else ""


def _keys(record: Mapping[str, str]) -> list[int]:
    names, values = list(record), list(record.values())
    return [at for at in _candidates(names, values) if simple(names[at]).endswith(tuple(FILE_NAMES))]


def _recognise_records(page: FirstPage) -> Claim:
    if page.binary or (page.json and not page.name.lower().endswith((".jsonl", ".ndjson"))):
        return Claim.NONE
    try:
        _, record = next(_records(page.text), (0, dict[str, str]()))
    except Invalid:
        return Claim.NONE
    listed = (keys := _keys(record)) and not _holds_samples(list(record), [list(record.values())], keys[0])
    return Claim.CERTAIN if listed else Claim.NONE


def _read_records(document: Document) -> None:
    key, entries = "", None
    require_room_for(_records(document.text), document.text.count("{"))
    for number, record in _records(document.text):
        with at_line(number):
            key = key or list(record)[_only(_keys(record), list(record))]
            if not record.get(key):
                raise Invalid(f"it has no '{printable(key, 40)}'")
            entries = entries or lists.Entries(document, is_url(record[key]))
            _add(entries, list(record), list(record.values()), list(record).index(key))


TABLE = DocumentFormat(recognise=_recognise_table, read=_read_table)
RECORDS = DocumentFormat(recognise=_recognise_records, read=_read_records)
