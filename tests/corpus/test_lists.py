import io
import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest

from rangefetch import Invalid
from rangefetch.formats.olmo.files import OlmoTokens
from tests.formats.archives import archive

URLS = ["https://host/a/0.npy", "s3://bucket/café 1.npy", "http://host:81/b.tar?key=1"]
MIX = "# A comment\nwiki,data/{TOKENIZER}/0.npy\n\nweb,data/{TOKENIZER}/1.npy\nwiki,data/{TOKENIZER}/0.npy\n"


def locations(corpus):
    return [shard.location for shard in corpus.shards]


@pytest.mark.parametrize(
    "saved",
    [
        "\n".join(URLS).encode(),
        "\r\n".join([*URLS, ""]).encode("utf-8-sig"),
        "\r".join(URLS).encode(),
        "\r\n".join(URLS).encode("utf-16"),
        "".join(f"\n  {url}\u00a0\t # why\n" for url in URLS).encode(),
        ("# shards\n" + "".join(f'"{url}",\n' for url in URLS)).encode(),
        "\n".join(["URL", *URLS]).encode(),
        "\n".join(URLS).replace("https://host", "HTTPS://Host:443").encode(),
        ('["' + '",\n "'.join(URLS) + '"]').encode(),
    ],
)
@pytest.mark.parametrize("name", ["shards.txt", "shards"])
def test_a_list_is_read_however_it_was_saved(read, saved, name):
    Path(name).write_bytes(saved)
    assert locations(read(name)) == URLS


def test_a_list_under_a_shard_s_name_is_still_a_list(read):
    Path("list.bin").write_text("https://host/0.npy\nhttps://host/1.npy\n")
    assert locations(read("list.bin")) == ["https://host/0.npy", "https://host/1.npy"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("not a url", "neither a URL nor a file"),
        ("host.org/part.npy", "neither a URL nor a file"),
        ("https:/host/part.npy", "neither a URL"),
        ("https://host:port/part.npy", "no valid host"),
        ("https://host/a.npy https://host/b.npy", "one on each line"),
        ("https://host/a.npy,4096", "one on each line"),
        ("https://host/a\0.npy", "control character"),
        ("https://host/{0..9.npy", "never closed"),
        ("https://host/{0..99999999999}.npy", "limit of 1,000,000"),
        ("https://host/*.npy", "no listings"),
        ("pipe:curl https://host/a.tar", "one on each line"),
        ("pipe:cat a.tgz", "never run"),
    ],
)
def test_a_bad_line_is_named_by_its_number(read, line, cause):
    Path("list.txt").write_text(f"# mine\n{URLS[0]}\n\n{line}\n{URLS[2]}\n")
    with pytest.raises(Invalid, match=rf"^list\.txt, line 4: .*{cause}"):
        read("list.txt")


def test_a_bad_line_s_secrets_are_not_repeated(read):
    Path("list.txt").write_text("https://me:hunter2@host:port/a.npy?token=hunter2\n")
    with pytest.raises(Invalid) as caught:
        read("list.txt")
    assert "hunter2" not in str(caught.value)


@pytest.mark.parametrize("text", ["", "\n\n", "# nothing yet\n"])
def test_a_list_of_nothing_is_an_error(read, text):
    Path("list.txt").write_text(text)
    with pytest.raises(Invalid, match="names no files" if text.strip() else "list.txt: it is empty"):
        read("list.txt")


def test_relative_lines_are_found_beside_the_list_or_in_the_current_folder(read):
    os.makedirs("lists")
    os.makedirs("data")
    for path in ("lists/a.npy", "data/b.npy"):
        Path(path).write_bytes(b"\0\0")
    Path("lists/all.txt").write_text("a.npy\ndata/b.npy\ndata/gone.npy\n")
    assert locations(read("lists/all.txt")) == ["lists/a.npy", "data/b.npy", "data/gone.npy"]


def test_standard_input_and_a_pipe_are_lists(read, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(URLS[0].encode())))
    reading, writing = os.pipe()
    os.write(writing, URLS[1].encode())
    os.close(writing)
    try:
        assert locations(read("-", f"/dev/fd/{reading}")) == URLS[:2]
    finally:
        os.close(reading)


def test_repeats_are_one_shard_but_stay_in_the_sequence(read):
    Path("list.txt").write_text("\n".join([*URLS, URLS[0]]))
    corpus = read("list.txt")
    assert (locations(corpus), corpus.sequence) == (URLS, (*URLS, URLS[0]))


def test_100_000_urls_are_read_without_a_request(read):
    Path("list.txt").write_text("".join(f"https://host/data/{number}.npy\n" for number in range(100_000)))
    shards = read("list.txt").shards
    assert (len(shards), shards[-1].name) == (100_000, "99999.npy")


@pytest.mark.parametrize(
    "data",
    [
        np.frombuffer(b"https://host/a.npy\n", np.uint8).astype("<u2").tobytes(),
        np.array([0xFEFF, *range(300, 900)], "<u2").tobytes(),
        archive({"https://host/a.txt": b"text"}),
        b'{"text": "one", "chunks": [1]}\n{"text": "two", "chunks": [2]}\n',
        b'{"count": 12, "failed": 0}',
        b"It was a dark night.\nSee https://host/ for more.\n" + b"The rain fell.\n" * 20,
        b"<!DOCTYPE html><html></html>",
        b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 1\n",
        b"Not Found\n",
        b"",
    ],
)
@pytest.mark.parametrize("name", ["part-0", "part-0.npy"])
def test_data_is_never_taken_for_a_list(read, data, name):
    Path(name).write_bytes(data)
    assert locations(read(name)) == [name]


@pytest.mark.parametrize("text", [MIX, MIX.replace(",", ";"), MIX.replace(",", "\t"), "label,path\n" + MIX])
def test_a_mix_joins_its_base_and_tokenizer(read, text):
    Path("mix").write_text(text)
    corpus = read("mix", mix_base="https://host/base", tokenizer="org/tok")
    first, second = (f"https://host/base/data/org/tok/{number}.npy" for number in (0, 1))
    assert corpus.sequence == (first, second, first)
    assert {shard.facts for shard in corpus.shards} == {OlmoTokens()}


def test_a_mix_says_what_it_lacks(read):
    Path("mix.txt").write_text(MIX + "web,data/{TOKENIZER}/2.npy,extra\n")
    with pytest.raises(Invalid, match="--mix-base"):
        read("mix.txt")
    with pytest.raises(Invalid, match=r"line 2: .*--tokenizer"):
        read("mix.txt", mix_base="s3://bucket")
    with pytest.raises(Invalid, match=r"line 6: .*label,path"):
        read("mix.txt", mix_base="s3://bucket", tokenizer="tok")


@pytest.mark.parametrize("before", ["- ", "* ", "1. ", "wget -c ", "https://host/a.npy?sig=1 "])
def test_a_line_with_more_than_its_url_is_refused_and_not_taken_for_data(read, tmp_path, before):
    (tmp_path / "list.txt").write_text(f"{before}https://host/b.npy\n" * 3)
    with pytest.raises(Invalid, match=r"list\.txt, line 1: .* Put just one on each line"):
        read("list.txt")


def test_a_json_array_may_name_local_shards_but_may_not_be_empty(read, tmp_path):
    names = [f"part-{number}.npy" for number in range(2000)]
    (tmp_path / "list.json").write_text(json.dumps(names))
    assert [shard.name for shard in read("list.json").shards] == names
    (tmp_path / "list.json").write_text("[]\n")
    with pytest.raises(Invalid, match="names no files"):
        read("list.json")


def test_a_glob_works_in_a_folder_with_brackets_in_its_name(read, tmp_path):
    (folder := tmp_path / "run[1]").mkdir()
    (folder / "a.npy").write_bytes(b"\1\0")
    (folder / "list.txt").write_text("*.npy\n")
    for argument in ("run[1]/list.txt", "run[1]/*.npy"):
        assert [shard.location for shard in read(argument).shards] == ["run[1]/a.npy"]


def test_a_million_bare_carriage_returns_are_read_in_linear_time(read, tmp_path):
    (tmp_path / "list.txt").write_bytes(b"https://host/a.npy" + b"\r" * 1_000_000 + b"https://host/b.npy")
    assert len(read("list.txt").shards) == 2
