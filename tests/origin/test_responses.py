from hypothesis import given
from hypothesis import strategies as st

from rangefetch.origin.faults import Fault
from rangefetch.origin.http import responses

NAMES = [
    "Content-Range",
    "Content-Length",
    "Content-Type",
    "Content-Encoding",
    "ETag",
    "Retry-After",
    "RateLimit",
    "Date",
]
VALUES = st.text(max_size=30) | st.from_regex(r"(bytes )?[0-9]{1,2}(-[0-9]{1,2}/([0-9]{1,2}|\*))?", fullmatch=True)
HEADERS = st.dictionaries(st.sampled_from(NAMES), VALUES)


@given(headers=HEADERS, asked=st.integers(0, 20))
def test_a_206_is_believed_only_if_it_starts_where_asked_and_adds_up(headers, asked):
    try:
        head = responses.head(206, headers, asked)
    except Fault as fault:
        assert str(fault).isprintable()
    else:
        assert head.start == asked < head.end <= (head.size or head.end)


@given(status=st.integers(100, 599), headers=HEADERS, body=st.binary(max_size=50))
def test_no_refusal_raises_or_asks_for_an_unbounded_wait(status, headers, body):
    fault = responses.refusal(status, headers, body, now=1e9)
    assert 0 <= fault.pause <= 300 and str(fault).isprintable()
