import random

from hypothesis import given
from hypothesis import strategies as st

from rangefetch.cache.record import Record
from rangefetch.protocol import segment
from rangefetch.ranges import PAGE

SEED = segment.seed("a" * 40)


@given(size=st.integers(1, 5 * PAGE), data=st.data())
def test_pages_are_sound_up_to_the_first_damaged_one(size, data):
    pages = bytearray(random.Random(size).randbytes(size))
    table = segment.sums(pages, SEED)
    assert segment.sound(table, pages, SEED) == segment.present(table) == -(-size // PAGE)
    at = data.draw(st.integers(0, size - 1))
    assert segment.sound(table, pages[:at], SEED) == at // PAGE
    pages[at] ^= 1 << data.draw(st.integers(0, 7))
    assert segment.sound(table, pages, SEED) == at // PAGE


def test_a_page_is_not_sound_in_another_place_or_version():
    page = bytes(PAGE)
    table = segment.sums(page, SEED)
    assert segment.sound(table, page, SEED + 1) == segment.sound(table, page, segment.seed("b" * 40)) == 0


@given(st.lists(st.sampled_from([0, 1, 1 << 56, 1 << 32, 2**64 - 1])))
def test_only_a_whole_entry_of_zeros_is_an_absent_page(entries):
    table = b"".join(entry.to_bytes(8, "little") for entry in entries)
    assert segment.present(table) == [*entries, 0].index(0)


@given(url=st.text(max_size=200), data=st.data())
def test_a_header_gives_its_record_back_or_nothing(url, data):
    record = Record("a" * 40, 5, url, "{}")
    header = bytearray(record.header())
    assert Record.decode(segment.parse_header(bytes(header))) == record
    at = data.draw(st.integers(0, len(header) - 1))
    assert segment.parse_header(bytes(header[:at])) is None
    header[at] ^= data.draw(st.integers(1, 255))
    assert segment.parse_header(bytes(header)) is None


def test_the_format_is_the_released_one():
    """Caches on users' disks hold these very bytes. Changing them needs a new format and a migration."""
    assert (segment.FORMAT, segment.TABLE_AT, segment.DATA_AT) == (2, 4096, 36864)
    assert segment.sums(b"page", SEED + 3).hex() == "5c89f9d581ce8bea"
    assert Record("a" * 40, 5, "u", "f").header() == bytes.fromhex("5246534547000001a5b9f07db447ab813e000000") + (
        b'["' + b"a" * 40 + b'", 5, "u", "f", 0.0]'
    )
