import json
from pathlib import Path

import pytest

from rangefetch import Invalid
from tests.check.datasets import edit_json, write_litdata, write_mds, write_wids

WRITERS = [write_wids, write_mds, write_litdata]


@pytest.mark.parametrize("write", WRITERS)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_an_index_is_told_by_its_content_and_gives_sizes(read, write, encoding):
    index = write(Path("data"))
    Path("data/about").write_text(json.dumps(json.loads(index.read_text()), indent=1), encoding, newline="\r\n")
    index.unlink()
    corpus = read("data/about")
    assert [file.name for file in corpus.indexes] == ["about"]
    assert {shard.name for shard in corpus.shards} == {path.name for path in Path("data").iterdir()} - {"about"}
    assert all(Path(shard.location).stat().st_size in shard.sizes for shard in corpus.shards)


def test_a_folder_s_indexes_speak_for_its_files(read):
    write_mds(Path("data/train"))
    write_wids(Path("data/val"))
    Path("data/notes.txt").write_text("https://host/where/this/came/from\n")
    corpus = read("data")
    assert [file.name for file in corpus.indexes] == ["train/index.json", "val/index.json"]
    known = {shard.name: bool(shard.digests) for shard in corpus.shards}
    assert known == {"train/shard.mds": True, "val/0.tar": True, "val/1.tar": True, "notes.txt": False}


def test_indexes_may_be_named_by_a_pattern_a_list_or_another_index(read):
    for name in "ab":
        write_wids(Path(name))
    Path("list.txt").write_text("a/index.json\nb/index.json\n")
    parts = [{"source_url": f"{name}/index.json"} for name in "ab"]
    Path("all.json").write_text(json.dumps({"wids_version": 1, "datasets": parts}))
    for argument in ("{a,b}/index.json", "*/index.json", "list.txt", "all.json"):
        corpus = read(argument)
        assert [shard.name for shard in corpus.shards] == ["a/0.tar", "a/1.tar", "b/0.tar", "b/1.tar"]
        assert {"a/index.json", "b/index.json"} <= {file.name for file in corpus.indexes}


@pytest.mark.parametrize("write", WRITERS)
def test_a_cut_index_is_an_error_that_can_be_collected(read, write):
    index = write(Path("data"))
    index.write_text(index.read_text()[:-30])
    with pytest.raises(Invalid, match=r"^data/index\.json, line 1, .*not valid JSON"):
        read(index)
    bad = []
    corpus = read(index, "other.npy", on_bad_index=lambda location, _: bad.append(location))
    assert (bad, [shard.location for shard in corpus.shards]) == (["data/index.json"], ["other.npy"])


@pytest.mark.parametrize("name", ["../x", "/etc/x", "a/../../x", "https://host/x", "", None])
def test_a_shard_s_name_cannot_leave_the_index_s_folder(read, name):
    edit_json(write_mds(Path("a")), lambda document: document["shards"][0]["raw_data"].update(basename=name))
    edit_json(write_litdata(Path("b")), lambda document: document["chunks"][0].update(filename=name))
    with pytest.raises(Invalid, match=r"shards\[0\]\.raw_data\.basename is"):
        read("a")
    with pytest.raises(Invalid, match=r"chunks\[0\]\.filename is"):
        read("b")


@pytest.mark.parametrize("data", [b"", bytes(100), b"{}", b"[1]", b"Not Found", b'["file://index.json"]'])
def test_an_index_json_that_is_no_index_never_passes_for_a_shard(read, data):
    Path("index.json").write_bytes(data)
    with pytest.raises(Invalid, match=r"^index\.json"):
        read("index.json")
