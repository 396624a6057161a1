import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangefetch import Invalid, urls


@pytest.mark.parametrize(
    ("url", "route"),
    [
        (" HTTP://Example.ORG:80/A b/é?x=%2F#top\r\n", "/http/example.org/A%20b/%C3%A9?x=%2F"),
        ("https://h:8443//a/../%7E", "/https/h:8443//a/../%7E"),
        ("https://u:p@[::1]:1?q", "/https/u:p@[::1]:1/?q"),
        ("s3://b/a b+%20?#", "/s3/b/a%20b%2B%2520%3F%23"),
        ("rangefetch://s3://b/k", "/s3/b/k"),
        ("corpus://a%20b", "/corpus/a%20b"),
    ],
)
def test_a_url_has_one_route(url, route):
    assert urls.to_route(url) == route


@given(st.text(st.characters(exclude_categories=["Cs"]), min_size=1))
def test_any_s3_key_survives_the_route(key):
    route = urls.to_route(f"s3://bucket/{key}")
    assert route.isascii() and route.isprintable() and " " not in route
    assert urls.from_route(route) == f"s3://bucket/{key}"


@given(st.sampled_from(["http://", "https://h/", "s3://", "x://", ""]), st.text() | st.text("a.:/@[]?#% \n1"))
def test_any_text_is_refused_or_makes_a_safe_route_that_leads_back(start, rest):
    try:
        url = urls.normalize(start + rest)
    except Invalid as error:
        assert str(error).isprintable()
        return
    route = urls.to_route(url)
    assert route.isascii() and route.isprintable() and " " not in route
    assert url == urls.normalize(url)
    assert urls.from_route(route) == (url.partition("#")[0] if url.startswith("x://") else url)


@pytest.mark.parametrize(
    "url",
    [
        "https://u:SECRET@h/p",
        " rangefetch://http://u:a@SECRET@h/p",
        "https://u:SECRET/x?y@h/p",
        "https://h/p?sig=SECRET",
        "/https/u:SECRET@h/p?SECRET",
    ],
)
def test_redaction_removes_userinfo_and_query(url):
    assert "SECRET" not in urls.redact(url) and "h/p" in urls.redact(url)


@pytest.mark.parametrize("path", ["../x", "a/../../x", "%2e%2E/x", "..%2Fx", "%252e%252e/x", "..\\x", "..;/x"])
def test_nothing_climbs_out_of_a_prefix(path):
    assert not urls.is_under(f"http://h/data/{path}", "http://h/data/")


@pytest.mark.parametrize("url", ["https://h:8080/a@b", "https://[::1]:1/a@b", "https://h/a:b@c", "s3://b/a?b"])
def test_redaction_keeps_a_path_whole(url):
    assert urls.redact(url) == url


def test_a_prefix_covers_whole_steps_only():
    assert urls.is_under("s3://b/data/a..b", "s3://b/data")
    assert not urls.is_under("s3://b/database", "s3://b/data")
    assert not urls.is_under("s3://b2/x", "s3://b")
