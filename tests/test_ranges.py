import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangefetch import OutOfRange
from rangefetch.ranges import merge, parse_content_range, parse_range

numbers = st.integers(0, 300)


@given(first=numbers, last=numbers, size=numbers)
def test_every_form_selects_what_slicing_would(first, last, size):
    data = range(size)
    forms = {f"bytes={first}-": data[first:], f"bytes=-{last}": data[max(size - last, 0) :]}
    if first <= last:
        forms[f" Bytes = {first} - {last} "] = data[first : last + 1]
    for header, expected in forms.items():
        if expected:
            assert range(*parse_range(header).clip(size)) == expected
        else:
            with pytest.raises(OutOfRange):
                parse_range(header).clip(size)


@pytest.mark.parametrize(
    "header", ["", "bytes=", "bytes=-", "bytes=5-4", "bytes=0-1,3-4", "items=0-1", "bytes=\u0661-"]
)
def test_anything_but_one_byte_range_is_no_range(header):
    assert parse_range(header) is None


def test_numbers_of_any_length_are_clipped():
    assert parse_range("bytes=" + "0" * 5000 + "7-" + "9" * 5000).clip(10) == (7, 10)


@given(st.text(alphabet="bytes=0123456789-/*, \t\u0661", max_size=30) | st.text(max_size=30))
def test_no_text_raises_or_gives_a_span_that_contradicts_itself(text):
    wanted, claimed = parse_range(f"bytes={text}"), parse_content_range(f"bytes {text}")
    assert wanted is None or wanted.end is None or 0 <= wanted.start < wanted.end
    if claimed and claimed.span:
        assert claimed.span[0] < claimed.span[1] <= (claimed.span[1] if claimed.total is None else claimed.total)


@given(st.lists(st.tuples(numbers, numbers)))
def test_merged_spans_cover_the_same_bytes_and_never_touch(spans):
    merged = merge(spans)
    assert {n for span in merged for n in range(*span)} == {n for span in spans for n in range(*span)}
    assert all(merged[n][1] < merged[n + 1][0] for n in range(len(merged) - 1))
