import io
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rangefetch import Invalid
from rangefetch.parsers import npy

seeded = settings(derandomize=True, deadline=None, max_examples=100, database=None)


def saved(array, version=None):
    file = io.BytesIO()
    with warnings.catch_warnings(action="ignore"):
        np.lib.format.write_array(file, array, version)
    return file.getvalue()


def with_header(text, body=b"", alignment=64):
    text += " " * (-(len(text) + 13) % alignment) + "\n"
    return b"\x93NUMPY\x02\x00" + len(text).to_bytes(4, "little") + text.encode() + body


def layout_of(data, dtype=None):
    def read(offset, length):
        assert offset + length <= len(data)
        return data[offset : offset + length]

    wanted = None if dtype is None else npy.parse_dtype(dtype)
    return npy.complete_layout(npy.read_header(read, len(data)), len(data), wanted)


@seeded
@given(
    arrays.arrays(
        arrays.scalar_dtypes() | arrays.array_dtypes(max_size=3),
        arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=3),
    ),
    st.sampled_from("CF"),
    st.sampled_from([None, (3, 0)]),
)
def test_the_layout_locates_what_numpy_loads(array, order, version):
    data = saved(np.array(array, order=order), version)
    expected = np.load(io.BytesIO(data))
    layout = layout_of(data)
    assert (layout.dtype, layout.shape, layout.end) == (expected.dtype, expected.shape, len(data))
    assert data[layout.offset :] == expected.tobytes("F" if layout.fortran_order else "C")
    assert layout.row_major == expected.flags.c_contiguous


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_format_version_is_read(version):
    data = saved(np.arange(6, dtype=">u4").reshape(2, 3), version)
    assert layout_of(data) == npy.Layout(np.dtype(">u4"), (2, 3), False, len(data) - 24)


def test_field_names_outside_latin_1_survive():
    array = np.zeros(2, [("é\\語", "<u2")])
    assert layout_of(saved(array)).dtype == array.dtype


@pytest.mark.parametrize(("padding", "alignment"), [(0, 16), (0, 64), (20_000, 64)])
def test_the_declared_header_length_is_used(padding, alignment):
    text = "{'descr': '<u2', 'fortran_order': False, 'shape': (2,)}" + " " * padding
    data = with_header(text, b"abcd", alignment)
    assert data[layout_of(data).offset :] == b"abcd"


@pytest.mark.filterwarnings("ignore:.*Python 2")
def test_a_header_from_python_2_is_read():
    data = with_header("{'descr': '<u2', 'fortran_order': False, 'shape': (2L,), }", b"abcd")
    assert layout_of(data).shape == (2,)


def test_raw_tokens_are_told_from_a_header_by_magic():
    tokens = np.arange(100, dtype="uint16")
    assert layout_of(tokens.tobytes(), "uint16") == npy.Layout(tokens.dtype, (100,), False, 0)
    assert layout_of(saved(tokens), "uint16") == npy.Layout(tokens.dtype, (100,), False, 128)
    assert layout_of(b"", "uint16").shape == (0,)


@pytest.mark.parametrize(
    ("data", "dtype", "message"),
    [
        (bytes(8), None, "dtype is unknown"),
        (bytes(7), "uint16", "7 bytes are not a multiple of 2"),
        (bytes(8), "unit16", "not a NumPy dtype"),
        (bytes(8), object, "fixed size"),
        (bytes(8), "S", "fixed size"),
        (saved(np.arange(4, dtype="uint32")), "uint16", "header says uint32"),
        (saved(np.array([{}])), None, "pickled"),
        (saved(np.arange(4, dtype="uint32"))[:-1], None, "needs 144 bytes, found 143"),
        (b"\x93NUMPY\x09\x00" + bytes(100), None, "version 9.0"),
        (b"\x93NUMPY\x02\x00\xff\xff\xff\xff", None, "over the limit"),
        (with_header("__import__('os').getpid()"), None, "malformed"),
        (with_header("(" * 100_000), None, "malformed"),
        (with_header("{'descr': '<u2', 'fortran_order': False, 'shape': (-1,)}"), None, "negative"),
        (
            with_header(f"{{'descr': '<u2', 'fortran_order': False, 'shape': {(10**99,) * 60}}}"),
            None,
            "needs",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_what_cannot_be_read_is_refused_by_cause(data, dtype, message):
    with pytest.raises(Invalid, match=message):
        layout_of(data, dtype)


def test_every_cut_after_the_magic_is_refused():
    data = saved(np.arange(8, dtype="uint8"))
    for size in range(len(npy.MAGIC), len(data)):
        with pytest.raises(Invalid, match=r"truncated|ends inside"):
            layout_of(data[:size], "uint8")


@seeded
@given(st.integers(6, 127), st.integers(0, 255))
def test_a_damaged_header_is_refused_or_stays_inside_the_file(position, byte):
    data = bytearray(saved(np.arange(12, dtype="uint16").reshape(3, 4)))
    data[position] = byte
    try:
        layout = layout_of(bytes(data))
    except Invalid:
        return
    assert layout.offset <= layout.end <= len(data)
