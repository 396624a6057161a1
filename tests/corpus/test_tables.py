"""Lists as people hold them, and locks."""

import gzip
import hashlib
import json
import tracemalloc
from pathlib import Path

import pytest

from rangefetch import Invalid
from rangefetch.corpus.text import unpacked
from rangefetch.protocol import lock

A, B = URLS = ["https://host/a.npy", "s3://bucket/b, c.tar"]
SUM = hashlib.sha256(b"").hexdigest()
LOCK = "".join(lock.lines(lock.LockedFile(url, 5, etag="x", first_page="y") for url in URLS))
LISTS = {
    "comma.csv": f'id,url,bytes\n1,{A},5\n2,"{B}",5\n',
    "excel.csv": f"\ufeffsep=;\r\nShards of March;;\r\n;;\r\nID;URL;Bytes\r\n1;{A};5\r\n\r\n2;{B};5\r\n",
    "hashes.csv": f'#id,url\n#1,{A}\n# 9,https://host/old.npy\n#2,"{B}"\n',
    "tabs.tsv": f"{A}\t5\n{B}\t7\n",
    "pipes.txt": f"split | s3_uri\ntrain | {A}\ntrain | {B}\n",
    "two.csv": f"homepage;path\nhttps://host/about;{A}\nhttps://host/about;{B}\n",
    "records.jsonl": "".join(json.dumps({"split": "train", "Path": url}) + "\r\n" for url in URLS),
    "array.json": json.dumps([{"url": url, "size": 5} for url in URLS], indent=2),
    "remarks.jsonl": "# March\n" + "".join(json.dumps({"url": url}) + ",\n" for url in URLS),
    "SHA256SUMS": f"{SUM}  {A}\n{SUM.upper()} *{B}\n",
    "data.lock": "\ufeff" + LOCK.replace("\n", "\r\n\r\n"),
    "title.csv": f"Shards, as of March\nSize, in bytes;url\n5;{A}\n5;{B}\n",
    "mixed.csv": f'"a;b|c",url\n"d;e|f",{A}\n"g;h|i","{B}"\n',
    "tab.csv": f'id,url,note\n1,{A},a\tb\n2,"{B}",\n',
    "notes.csv": f"url;notes\n{A};{'word, ' * 20}\n{B};\n",
    "fenced.csv": f'```csv\nurl,size\n{A},5\n"{B}",5\n```\n',
    "fenced.txt": f"```\n{A}\n{B}\n```",
    "late-tab.csv": f'url,note\n{A},a\tb\n"{B}",\n',
    "aria2.txt": f"{A}\n  split=4\n\tchecksum=sha-256={SUM}\n{B}\n out=b, c.tar\n",
    "plain.txt": "\n".join(URLS),
}


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("name", LISTS)
def test_each_form_gives_the_same_files(read, name, packed):
    data = LISTS[name].encode()
    (path := Path(name + ".gz" * packed)).write_bytes(gzip.compress(data) if packed else data)
    assert read(path).sequence == (A, B)


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.csv", f"source,target\n{A},{A}\n", "line 2: both 'source' and 'target' could name the files"),
        ("a.csv", f"id,url\n1,{A}\n2,{A}\n3\n", "line 4: expected 2 columns"),
        ("a.csv", f"id,url\n1,{A}\n2,{A}\n3,{B}\n", "line 4: expected 2 columns"),
        ("a.csv", f"url,about\n{A},{'word ' * 20}\n", "line 2: .*'about' holds text, so this could be a list or data"),
        ("a.jsonl", json.dumps({"url": A, "meta": {"a": 1}}), "line 1: .*'meta' holds text"),
        ("a.csv", f"url,md5\n{A},abc\n", "line 2: its md5 is not 32 hexadecimal digits"),
        ("a.jsonl", f'{{"url": "{A}"}}\n{{"uri": "{A}"}}\n', "line 2: it has no 'url'"),
        ("a.jsonl", f'{{"url": "{A}"}}\n{{"url": "{A}', "line 2: it is not a JSON object"),
        ("a.json", f'[{{"url": "{A}"}},', "line 1: the array has no end"),
        ("a.json", f'["{A}",]', "line 1, column .* is not valid JSON"),
        ("a.json", f'// mine\n["{A}"]', "line 1, column 1 is not valid JSON"),
        ("a.txt", f"{A}\n checksum=md5=0123456789", "line 1: its checksum is not 32 hexadecimal digits"),
        ("MD5SUMS", f"{SUM[:32]}  a.npy\n{SUM[:32]}  b.npy\nc.npy\n", "line 3: .* not a digest and a name"),
        ("ls.txt", "2026-06-01 00:00:00      40000 d/s-0.bin\n", "line 1: .*aws s3 ls"),
        ("a.lock", LOCK.replace('lock": 1', 'lock": 3'), "line 1: the lock has format 3"),
        ("a.lock", LOCK[:-20], "line 3: it is not valid JSON"),
        ("a.lock", "".join(LOCK.splitlines(True)[:2]), "line 2: it ends after 1 files, and its first line says 2"),
        ("a.lock", "".join(LOCK.splitlines(True)[1:]), "line 1: it is not the start of a rangefetch lock"),
        ("a.lock", LOCK.replace("\n", "\n<<<<<<< HEAD\n", 1), "line 2: it is the mark of a merge conflict"),
        ("a.lock", LOCK.replace('"size": 5', '"size": -5'), "line 2: its size is malformed"),
        ("a.lock", LOCK.replace("etag", "etah"), "line 2: it has the unknown key 'etah'"),
        ("a.lock", LOCK.replace(B, A), "line 3: .* is listed twice"),
    ],
)
def test_an_ambiguous_or_damaged_file_is_refused_with_its_line(read, name, text, cause):
    Path(name).write_text(text)
    with pytest.raises(Invalid, match=f"^{name}, {cause}"):
        read(name)


def test_a_gzipped_list_that_is_cut_short_is_refused(read):
    Path("a.txt.gz").write_bytes(gzip.compress("".join(f"https://host/{n}.npy\n" for n in range(9999)).encode())[:-99])
    with pytest.raises(Invalid, match="not whole, valid gzip"):
        read("a.txt.gz")


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("a.jsonl", json.dumps({"url": A, "text": "Words."})),
        ("a.jsonl", json.dumps({"url": "https://host/page", "language": "en"})),
        ("a.csv", "id,url,caption\n1,https://host/1.jpg,A cat"),
        ("a.jsonl", json.dumps({"url": A, "conversations": [{"from": "human"}]})),
        ("a.jsonl", json.dumps({"file": "cc/0.json.gz", "raw_content": "word " * 50})),
        ("a.jsonl", json.dumps({"url": "https://host/page.aspx", "article": "word " * 50})),
        ("a.tsv", "a cat\thttps://host/1.jpg\na dog\thttps://host/2.jpg"),
        ("a.tsv", f"{SUM[:32]}\tThe quick brown fox"),
        ("a.csv", "name,age\nleft,1\nright,2"),
    ],
)
@pytest.mark.parametrize("packed", [False, True])
def test_documents_stay_data(read, name, text, packed):
    data = f"{text}\n".encode() * 2
    (path := Path(name + ".gz" * packed)).write_bytes(gzip.compress(data) if packed else data)
    assert read(path).sequence == (str(path),)


def test_sums_give_digests_for_literal_names_beside_them(read):
    Path("set").mkdir()
    lines = [f"{SUM}  ./a{{1,2}} #.npy", f"\\{SUM[:32]}  b\\\\c", f"SHA256 (d*.tar) = {SUM}", f"{SUM}  SUMS"]
    Path("set/SUMS").write_text("\n".join(lines))
    found = {shard.location: shard.digests for shard in read("set/SUMS").shards}
    sha256 = (("sha256", SUM),)
    assert found == {"set/a{1,2} #.npy": sha256, "set/b\\c": (("md5", SUM[:32]),), "set/d*.tar": sha256}
    assert read("set/SUMS", mix_base="s3://bucket/x").sequence[1] == "s3://bucket/x/b\\c"


@pytest.mark.parametrize("text", ["a/0.npy\na/{1,2}.npy", "path,tokens\na/0.npy,1\na/1.npy,1\n./a/2.npy,1"])
def test_a_base_applies_to_lists_with_no_labels(read, text):
    Path("mix.txt").write_text(text)
    assert read("mix.txt", mix_base="https://host/x/").sequence == tuple(f"https://host/x/a/{n}.npy" for n in range(3))


def test_a_name_that_exists_wins_over_its_reading_as_a_pattern(read_through, start_daemon, s3_origin, tmp_path):
    names = ["a[1].npy", "a{1,2}.npy", "a*.npy", "a?.npy"]
    for name in [*names, "a1.npy", "a2.npy"]:
        s3_origin.add(f"bucket/{name}", bytes(100))
        (tmp_path / name).write_bytes(bytes(100))
    daemon = start_daemon(env=s3_origin.aws_environment)
    for folder in ("s3://bucket", tmp_path):
        wanted = tuple(f"{folder}/{name}" for name in names)
        (listed := tmp_path / "list.txt").write_text("\n".join(wanted))
        assert read_through(daemon, *wanted).sequence == read_through(daemon, str(listed)).sequence == wanted
        assert read_through(daemon, f"{folder}/a[12].npy").sequence == (f"{folder}/a1.npy", f"{folder}/a2.npy")


def test_the_named_column_is_read_from_its_first_row_with_its_digests(read):
    rows = (f"{name},https://host/page,{SUM}\n" for name in ("README", "meta.json", "a.npy"))
    Path("a.csv").write_text("#path,source,sha256\n" + "".join(rows))
    corpus = read("a.csv", mix_base="s3://bucket")
    assert corpus.sequence == tuple(f"s3://bucket/{name}" for name in ("README", "meta.json", "a.npy"))
    assert {shard.digests for shard in corpus.shards} == {(("sha256", SUM),)}


def test_a_gzipped_table_about_the_parts_of_one_file_stays_data(read):
    Path("a.csv.gz").write_bytes(gzip.compress(b"0,97,id-1,s3://bucket/0.json.gz\n97,200,id-2,s3://bucket/0.json.gz\n"))
    assert read("a.csv.gz").sequence == ("a.csv.gz",)


MD5 = hashlib.md5(b"").hexdigest()


@pytest.mark.parametrize(
    ("name", "value", "digest"),
    [
        *(
            (name, SUM.upper(), ("sha256", SUM))
            for name in ("", "checksum", "Hash", "SHA-256 (hex)", "oid", "Resource hash", "x")
        ),
        ("", MD5, ("md5", MD5)),
        ("Content-MD5", "1B2M2Y8AsgTpgAmY7PhCfg==", ("md5", MD5)),
        ("digest", f"blake2s:{SUM}", ("blake2s", SUM)),
        ("crc32c", "AAAAAQ==", ("crc32c", "00000001")),
        ("xxh64", "0123456789abcdef", ("xxh64", "0123456789abcdef")),
        *((name, MD5, None) for name in ("uuid", "ETag", "uncompressed_md5", "mlflow_run", "git_sha")),
        ("checksum", "N/A", None),
        ("md5_ok", "true", None),
        ("md5_url", "sums/a.md5", None),
    ],
)
def test_a_digest_is_found_whatever_its_column_is_called(read, name, value, digest):
    Path("a.csv").write_text(f"url,{name}\n" * bool(name) + f"{A},{value}\n")
    Path("a.jsonl").write_text(json.dumps({"url": A, name: value}))
    for path in ("a.csv", "a.jsonl"):
        assert read(path).shards[0].all_digests == [digest] * bool(digest)


@pytest.mark.parametrize(
    ("name", "value"), [("checksum", "0123abcd"), ("crc64", MD5[:16]), ("sha3", SUM), ("hash", "to do")]
)
def test_a_digest_of_no_certain_kind_is_refused(read, name, value):
    Path("a.csv").write_text(f"url,{name}\n{A},{value}\n")
    with pytest.raises(Invalid, match=f"line 2: its {name} could be from several algorithms"):
        read("a.csv")


def test_other_columns_say_whose_digest_it_is_and_of_which_kind(read, caplog):
    Path("a.csv").write_text(f"source_url,algorithm,source_digest,mark\n{A},BLAKE2s,{SUM},{MD5}\n")
    assert read("a.csv").shards[0].all_digests == [("blake2s", SUM), ("md5", MD5)]
    assert caplog.messages == ["the column 'mark' is taken for each file's md5. If it is not that, remove it."]


@pytest.mark.parametrize(
    ("name", "value", "sizes"),
    [
        ("size", 5, (5,)),
        ("Size (bytes)", "1,024", (1024,)),
        ("size", 5.0, (5,)),
        ("byte_count", "1 234 566", (1234566,)),
        ("size", "1.2 GB", ()),
        ("shard_size", 5, ()),
        ("samples", 5, ()),
    ],
)
def test_a_size_is_found_where_it_is_a_number_of_bytes(read, name, value, sizes):
    Path("a.tsv").write_text(f"url\t{name}\n{A}\t{value}\n")
    Path("a.jsonl").write_text(json.dumps({"url": A, name: value}))
    for path in ("a.tsv", "a.jsonl"):
        assert (read(path).shards[0].agreed_sizes, read(path).sequence) == (sizes, (A,))


def test_a_size_that_is_not_exact_is_mentioned_once(read, caplog):
    Path("a.csv").write_text(f"url,size\n{A},1.2E+09\nhttps://host/b.npy,1.234\nhttps://host/c.npy,\uff15\n")
    assert [shard.sizes for shard in read("a.csv").shards] == [(), (), (5,)]
    assert caplog.messages == ["the column 'size' is ignored in rows where it is not a whole number of bytes."]


LINK = "https://host/api/file?id="


@pytest.mark.parametrize(
    ("name", "text", "names"),
    [
        ("a.csv", f"File Name,url\ntrain/a.npy,{LINK}1\n./val\\b,{LINK}2\n", ["train/a.npy", "val/b"]),
        ("a.csv", f"url,name,size\n{LINK}1,a.npy,5\n{LINK}2,b.tar,5\n", ["a.npy", "b.tar"]),
        ("a.tsv", f"{LINK}1\ta.npy\n{LINK}2\tb.tar\n", ["a.npy", "b.tar"]),
        ("a.jsonl", json.dumps({"url": "https://host/3", "path": "x/a.npy"}), ["x/a.npy"]),
        (
            "a.txt",
            f"{LINK}1\n out=a.npy\n dir=/data\n{A}\n dir=x\nhttps://host/y/c.npy",
            ["data/a.npy", "x/a.npy", "c.npy"],
        ),
        ("a.csv", f"url,name\n{A},wiki.en\nhttps://host/b.npy,The web\n", ["a.npy", "b.npy"]),
        ("a.csv", f"url,path\n{A},/mnt/old/0.npy\nhttps://host/b.npy,../1.npy\n", ["a.npy", "b.npy"]),
        ("a.csv", "url,filename\nhttps://host/a/0.npy,0.npy\nhttps://host/b/0.npy,0.npy\n", ["a/0.npy", "b/0.npy"]),
        ("a.csv", "url;filename\nhttps://host/{0,1}.npy;all.npy\n", ["0.npy", "1.npy"]),
    ],
)
def test_a_list_names_its_files(read, name, text, names):
    Path(name).write_text(text)
    assert [shard.name for shard in read(name).shards] == names


@pytest.mark.parametrize(
    ("name", "head", "line"),
    [
        ("a.txt", "", f"{A}\n"),
        ("a.csv", "url,size\n", f"{A},5\r"),
        ("SUMS", "", f"{SUM}  a.npy\n"),
        ("a.jsonl", "", f'{{"url": "{A}"}}\n'),
        ("a.json", "[", f'"{A}",'),
    ],
)
def test_too_many_entries_are_refused_before_any_is_kept(read, monkeypatch, name, head, line):
    monkeypatch.setattr("rangefetch.parsers.braces.MAX_NAMES", 100)
    monkeypatch.setattr("rangefetch.corpus.builder.CorpusBuilder.add", None)
    Path(name).write_text(head + line * 101, newline="")
    with pytest.raises(Invalid, match="over the limit of 100 files"):
        read(name)


def test_too_much_is_refused_before_it_is_unpacked_into_memory():
    packed = gzip.compress(bytes(64 << 20), 1)
    tracemalloc.start()
    try:
        with pytest.raises(Invalid, match="unpacks to more than the limit"):
            unpacked(packed, 60 << 20)
        assert tracemalloc.get_traced_memory()[1] < 8 << 20
    finally:
        tracemalloc.stop()
