import io
import itertools
import pickle

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from rangefetch import Invalid, NotFound

numbers = itertools.count()
CUBE = np.arange(40 * 300 * 4, dtype=">i4").reshape(40, 300, 4)


def saved(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


@pytest.fixture
def remote(module_daemon, origin):
    client = module_daemon.client()
    return lambda content, dtype=None: client.array(origin.add(f"{next(numbers)}.npy", content), dtype)


def assert_same(found, expected):
    assert (type(found), found.dtype, found.shape) == (type(expected), expected.dtype, expected.shape)
    assert found.tobytes() == expected.tobytes()


def test_indexing_agrees_with_numpy(remote):
    array = remote(saved(CUBE))
    rows = arrays.arrays(
        "int16", arrays.array_shapes(min_dims=0, max_dims=2, min_side=0), elements=st.integers(-40, 39)
    )

    @settings(suppress_health_check=list(HealthCheck), max_examples=200)
    @given(
        arrays.basic_indices(CUBE.shape, allow_newaxis=True)
        | arrays.integer_array_indices(CUBE.shape)
        | rows
        | st.tuples(rows, st.slices(300), st.integers(0, 3))
        | st.lists(st.integers(-40, 39))
        | arrays.arrays(bool, 40)
    )
    def agrees(key):
        assert_same(array[key], CUBE[key])

    agrees()


def test_the_same_tokens_come_from_a_raw_file_and_from_one_with_a_header(remote):
    tokens = np.arange(1_500_000, dtype="uint32")
    for array in remote(tokens.tobytes(), "uint32"), remote(saved(tokens)):
        assert (len(array), array.shape, array.dtype, array.ndim) == (
            len(tokens),
            tokens.shape,
            tokens.dtype,
            1,
        )
        for key in np.s_[:10], np.s_[5:-5], np.s_[::1001], np.s_[-1], np.s_[1_499_990:2_000_000], np.s_[9:3]:
            assert_same(array[key], tokens[key])
        assert array[:10].flags.writeable
        assert array[5:].flags.writeable
        assert_same(np.asarray(array), tokens)
        assert_same(pickle.loads(pickle.dumps(array))[7:9], tokens[7:9])


def test_narrow_row_numbers_reach_past_4_gib(module_daemon, origin):
    content = origin.add_virtual("six.npy", 6 << 30)
    array = module_daemon.client().array(origin.url("six.npy"), "uint32")
    row = 2**30 + 7
    expected = np.frombuffer(content[4 * row : 4 * row + 8], "uint32")
    assert array[np.int32(row)] == expected[0]
    assert_same(array[np.uint32(row) : np.uint32(row + 2)], expected)
    assert_same(array[np.array([row, row + 1], "int32")], expected)
    assert len(array[:: 2**27]) == 12
    assert origin.bytes_sent < 4 << 20


@pytest.mark.parametrize(
    "array",
    [
        np.array(3.5),
        np.zeros((0, 3)),
        np.zeros((3, 0)),
        np.arange(4).astype("M8[s]"),
        np.ones(3, [("a", "u1"), ("b", ">f8", 2)]),
    ],
    ids=["no axes", "no rows", "empty rows", "dates", "records"],
)
def test_unusual_arrays_are_read(remote, array):
    found = remote(saved(array))
    assert_same(found[()], array[()])
    if array.ndim:
        assert_same(found[::-1], array[::-1])
        assert [row.tobytes() for row in found] == [row.tobytes() for row in array]


def test_fortran_order_is_read_whole_but_not_by_rows(remote):
    array = remote(saved(np.asfortranarray(CUBE)))
    assert_same(array[:], CUBE)
    for key in 0, np.s_[1:3], [1, 2]:
        with pytest.raises(Invalid, match="Fortran order"):
            array[key]


@pytest.mark.parametrize(
    "key", [40, -41, [0, 40], 1.0, [0.5], "a", True, [True], np.array([2**64 - 1], "uint64")], ids=repr
)
def test_a_bad_index_is_an_index_error(remote, key):
    with pytest.raises(IndexError):
        remote(saved(CUBE))[key]


def test_errors_name_the_file_but_not_its_query(module_daemon, origin):
    client = module_daemon.client()
    with pytest.raises(Invalid, match=r"cut\.npy.* is truncated") as caught:
        client.array(origin.add("cut.npy", saved(CUBE)[:-1]) + "?signature=secret")
    assert "secret" not in str(caught.value)
    with pytest.raises(Invalid, match=r"raw\.npy.*dtype"):
        client.array(origin.add("raw.npy", bytes(64)))
    with pytest.raises(NotFound):
        client.array(origin.url("missing.npy"))
