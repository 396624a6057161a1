import hashlib
import itertools
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangefetch.digests import Digests, PieceSums


@pytest.mark.parametrize(
    ("algorithm", "value"),
    [
        ("crc32", "cbf43926"),
        ("crc32c", "e3069283"),
        ("crc64nvme", "ae8b14860a799888"),
        ("git-sha1", hashlib.sha1(b"blob 9\x00123456789").hexdigest()),
    ],
)
def test_the_standard_check_values(algorithm, value):
    digests = Digests([(algorithm, value)], 9)
    digests.update(b"1234")
    assert digests.mismatch()
    digests.update(b"56789")
    assert digests.mismatch() is None


@given(st.binary(min_size=1, max_size=60), st.sampled_from([0, 1, 7, 60]), st.data())
def test_the_crcs_of_pieces_in_any_order_give_that_of_the_whole(content, part_size, data):
    crc = lambda piece: zlib.crc32(piece).to_bytes(4, "big")  # noqa: E731
    algorithm, expected = "crc32", crc(content)
    if part_size:
        parts = [content[at : at + part_size] for at in range(0, len(content), part_size)]
        algorithm, expected = f"crc32/{part_size}", crc(b"".join(map(crc, parts)))
    edges = sorted({0, len(content), *data.draw(st.sets(st.integers(0, len(content))))})
    sums, digests = PieceSums(algorithm), Digests([(algorithm, expected.hex())])
    for start, end in data.draw(st.permutations(list(itertools.pairwise(edges)))):
        sums.add(start, content[start:end])
    for start, end, value in sums.in_order():
        digests.skip(end - start, value)
    assert digests.mismatch() is None
