"""What a Parquet file's footer says of its rows and its length. The footer is in Thrift's compact protocol. No I/O."""

import io
from typing import Any, NamedTuple

from rangefetch.errors import Invalid

_BINARY, _LIST, _SET, _STRUCT = 8, 9, 10, 12
_INTEGERS = (4, 5, 6)
_WIDTHS = {1: 1, 2: 1, 3: 1, 7: 8}  # Booleans in a list, bytes and doubles.


class Footer(NamedTuple):
    rows: int
    data_end: int
    """Where its last column ends."""


def read_footer(data: bytes) -> Footer:
    try:
        fields = _value(io.BytesIO(data), _STRUCT)
        # The numbers are those of parquet.thrift. A chunk with a path lies in another file.
        columns = [chunk[3] for group in fields[4] for chunk in group[1] if 3 in chunk and not chunk.get(1)]
        ends = (min(one[9], one.get(11) or one[9]) + one[7] for one in columns)
        return Footer(int(fields[3]), max(ends, default=0))
    except (LookupError, TypeError, ValueError, AttributeError, OverflowError, RecursionError):
        raise Invalid("it cannot be parsed") from None


def _number(stream: io.BytesIO) -> int:
    number = 0
    for shift in range(0, 70, 7):
        number |= ((byte := stream.read(1)[0]) & 127) << shift
        if byte < 128:
            return number
    raise ValueError


def _value(stream: io.BytesIO, kind: int) -> Any:
    """A struct is a dict by field number. Each value takes a byte at least, so no count outruns the data."""
    if kind in _INTEGERS:
        return ((number := _number(stream)) >> 1) ^ -(number & 1)
    if kind == _BINARY:
        return stream.read(_number(stream))
    if kind in (_LIST, _SET):
        count, kind = divmod(stream.read(1)[0], 16)
        return [_value(stream, kind) for _ in range(_number(stream) if count == 15 else count)]
    if kind != _STRUCT:
        return stream.read(_WIDTHS[kind])[0]
    fields, field = {}, 0
    while head := stream.read(1)[0]:
        step, kind = divmod(head, 16)
        field = field + step if step else _value(stream, _INTEGERS[0])
        fields[field] = kind == 1 if kind in (1, 2) else _value(stream, kind)
    return fields
