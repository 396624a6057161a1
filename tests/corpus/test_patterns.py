import os
from pathlib import Path

import pytest
from braceexpand import braceexpand
from hypothesis import given, settings
from hypothesis import strategies as st

from rangefetch import Invalid
from rangefetch.parsers.braces import expand


def test_braces_and_double_colons_expand_as_in_webdataset():
    assert expand("s3://b/{08..10}.tar::http://[::1]:80/{a,b}.tar") == [
        *("s3://b/08.tar", "s3://b/09.tar", "s3://b/10.tar"),
        *("http://[::1]:80/a.tar", "http://[::1]:80/b.tar"),
    ]


@pytest.mark.parametrize(
    "pattern",
    [
        "{0..1000000}",
        "{0..999}{0..999}{a,b}",
        "{a,b}" * 64,
        "{x,{0..99999999999999}}",
        "{0.." + "9" * 5000 + "}",
    ],
)
def test_too_many_names_are_refused_before_any_is_made(pattern):
    with pytest.raises(Invalid, match="limit of 1,000,000"):
        expand(pattern)


@pytest.mark.parametrize("pattern", ["a{0..3", "a0..3}", "{0-3}", "{0...3}", "{" * 99 + "}" * 99])
def test_a_mistyped_range_is_an_error(pattern):
    with pytest.raises(Invalid):
        expand(pattern)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["{", "}", ",", "x", "{1..3}", "{9..0..4}", "{a..c}", "{,}"]), max_size=8))
def test_the_count_made_in_advance_is_exact(parts):
    pattern = "p" + "".join(parts)
    try:
        names = expand(pattern)
    except Invalid as error:
        assert "clos" in str(error)
        return
    assert names == list(braceexpand(pattern)) == expand(pattern, room=len(names))
    if "{" in pattern:
        with pytest.raises(Invalid):
            expand(pattern, room=len(names) - 1)


def test_local_globs_folders_and_literal_names(read):
    os.makedirs("data/deep")
    for name in ("a.npy", "b.tar", "deep/c.npy", ".hidden", "{0..1}[x].npy"):
        Path("data", name).write_bytes(b"\0\0")
    os.symlink("..", "data/deep/loop")

    def names(argument):
        return [shard.name for shard in read(argument).shards]

    assert names("data") == ["a.npy", "b.tar", "{0..1}[x].npy", "deep/c.npy"]
    assert names("data/?.*") == ["a.npy", "b.tar"]
    assert names("data/{0..1}[x].npy") == ["{0..1}[x].npy"]
    assert names(f"file://{os.getcwd()}/data/a.npy::data/deep/c.npy") == ["a.npy", "deep/c.npy"]
    with pytest.raises(Invalid, match="no file matches"):
        read("data/*.bin")
    with pytest.raises(Invalid, match="neither a URL nor a file"):
        read("lsit.txt")
