"""Hypothesis strategies that damage bytes and JSON documents."""

import json

from hypothesis import strategies as st

_WORDS = [b"\0\0\0\0", b"\xff\xff\xff\xff", b"\xff\xff\xff\x7f", b"\0\0\0\x40", b"\1\0\0\0", b"\xff" * 8]
_VALUES = [
    None,
    True,
    -1,
    0,
    1,
    2**24,
    2**32 - 1,
    2**62,
    10**30,
    1.5,
    "",
    "x",
    "..",
    "\0",
    "\ud800",
    "\x1b[2J",
]
_VALUES += [
    [],
    [None],
    [[]],
    {},
    {"a": None},
    "ndarray",
    "ndarray:int32:0,9",
    "bytes",
    "zstd",
    "gz",
    "sample",
]


@st.composite
def damaged_bytes(draw, data):
    data = bytearray(data)
    for _ in range(draw(st.integers(1, 3))):
        size = len(data)
        at = draw(st.integers(0, min(size, 160)) | st.integers(0, size) | st.integers(max(0, size - 40), size))
        new = draw(st.sampled_from(_WORDS) | st.binary(min_size=1, max_size=4))
        how = draw(st.sampled_from(["overwrite", "overwrite", "overwrite", "cut", "insert", "remove"]))
        if how == "overwrite":
            data[at : at + len(new)] = new
        elif how == "cut":
            del data[at:]
        else:
            data[at : at + (len(new) if how == "remove" else 0)] = new if how == "insert" else b""
    return bytes(data)


def _slots(node):
    keys = node if isinstance(node, dict) else range(len(node)) if isinstance(node, list) else ()
    for key in keys:
        yield node, key
        yield from _slots(node[key])


@st.composite
def damaged_json(draw, data):
    """Still JSON, so that the damage gets past the JSON parser."""
    document = json.loads(data)
    slots = list(_slots(document))
    node, key = slots[draw(st.integers(0, len(slots) - 1))]
    if draw(st.integers(0, 9)):
        node[key] = draw(st.sampled_from(_VALUES))
    else:
        del node[key]
    return json.dumps(document).encode()


def damaged(name, data):
    return (
        damaged_json(data) | damaged_json(data) | damaged_bytes(data) if name.endswith(".json") else damaged_bytes(data)
    )
