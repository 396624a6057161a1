"""Pages, tokens that repeat, folder markers, and buckets that may not be listed."""

import json
from xml.etree import ElementTree

import fsspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

import rangefetch
from rangefetch.client.listing import Listed, without_markers
from rangefetch.origin.backend import ListedObject, ListQuery
from rangefetch.origin.stores.trees import page_of
from rangefetch.origin.version import Validator
from rangefetch.server.listings import Position
from tests.formats.archives import archive
from tests.support import faults
from tests.support.daemon import Daemon
from tests.support.origin import Origin

TEXT = st.text("a-/0", max_size=4)


@given(st.sets(TEXT.filter(bool)), TEXT, st.sampled_from(["", "/", "-", "a0"]), TEXT, st.integers(1, 4))
def test_the_pages_of_a_tree_are_those_of_a_bucket(keys, prefix, delimiter, after, most):
    entries, query, found = (
        [ListedObject(key, 1, 0, Validator()) for key in sorted(keys)],
        ListQuery(prefix, most, delimiter, "", after),
        [],
    )
    while query:
        page = page_of(entries, query)
        names = sorted([*(item.key for item in page.objects), *page.folders])
        assert len(names) == most or (len(names) < most and not page.token)
        found, query = found + names, page.token and query._replace(token=page.token)
    rests = [key[len(prefix) :] for key in keys if key.startswith(prefix)]
    names = {prefix + ("".join(rest.partition(delimiter)[:2]) if delimiter else rest) for rest in rests}
    assert found == sorted(name for name in names if name > after)


@given(st.dictionaries(TEXT.filter(bool), st.sampled_from([0, 0, 1])))
def test_only_empty_objects_with_a_folder_s_name_are_markers(sizes):
    entries = [Listed(*pair) for pair in sorted(sizes.items())]
    kept = [
        one
        for one in entries
        if one.size or one.url.endswith("/") or not any(url.startswith(f"{one.url}/") for url in sizes)
    ]
    assert list(without_markers(entries)) == kept


@given(st.integers(0, 40), st.integers(1, 40))
def test_any_cycle_of_tokens_is_noticed_and_nothing_else(lead, length):
    position, tokens = (
        Position(),
        [f"é {n if n < lead else lead + (n - lead) % length}" for n in range(3 * (lead + length) + 2)],
    )
    for number, token in enumerate(tokens):
        if (position := position.then(token)) is None:
            assert number >= lead + length
            return
        assert Position.parse(str(position)) == position
    pytest.fail("the cycle went unnoticed")


@pytest.fixture(scope="module")
def store():
    with Origin(s3=True) as store:
        yield store


@pytest.fixture(scope="module")
def daemon(store):
    with Daemon("--allow", "s3://", "--allow", store.base, env=store.aws_environment) as daemon:
        yield daemon


def test_a_listing_ends_when_the_store_repeats_its_token(daemon, store):
    page = b"<IsTruncated>true</IsTruncated><NextContinuationToken>stuck</NextContinuationToken>"
    store.fault = faults.on_path("stuck/", faults.status(200, b"<ListBucketResult>%b</ListBucketResult>" % page))
    with pytest.raises(rangefetch.Unavailable, match="repeats its continuation token"):
        list(daemon.client().listing("s3://stuck/"))
    assert daemon.get("/s3/stuck").status == 502


def test_a_marker_never_hides_a_folder(daemon, store, tmp_path):
    store.objects |= {"marked/d/": b"", "marked/d/train": b"", "marked/d/train-0": b"", "marked/d/train/0.npy": b"0"}
    for corpus, names in {"d/": ["train-0", "train/0.npy"], "d/train": ["0.npy"]}.items():
        done = daemon.cli("get", f"s3://marked/{corpus}", "-o", str(folder := tmp_path / str(len(names))))
        assert done.returncode == 0, done.stderr
        assert sorted(str(path.relative_to(folder)) for path in folder.rglob("*") if path.is_file()) == names
    system = fsspec.filesystem("rangefetch", socket=daemon.socket, skip_instance_cache=True)
    assert system.isdir("s3://marked/d/train") and system.isfile("s3://marked/d/train-0")
    assert system.glob("s3://marked/d/*/*.npy") == ["s3://marked/d/train/0.npy"]
    assert system.ls("s3://marked/d", detail=False) == ["s3://marked/d/train", "s3://marked/d/train-0"]


def test_keys_stay_text_in_xml(daemon, store):
    store.add("odd/" + (key := "a\t<b>&\r\n\u00a0'\""), b"x")
    assert ElementTree.fromstring(daemon.get("/s3/odd").body).findtext("{*}Contents/{*}Key") == key
    assert daemon.get("/s3/odd?versions").status == 501


def test_optional_files_are_absent_where_a_missing_key_is_refused(daemon, store):
    """As S3 answers those who may not list a bucket."""
    shard = {
        "format": "mds",
        "samples": 1,
        "column_names": ["a"],
        "column_encodings": ["bytes"],
        "column_sizes": [None],
    }
    shard |= {"compression": None, "raw_data": {"basename": "shard.00000.mds", "bytes": 4, "hashes": {}}}
    documents = {
        "mds/index.json": {"version": 2, "shards": [shard]},
        "lev/shard_ledger.json": {
            "total_num_rows": 1,
            "shard_rows": {"0": 1},
            "is_finished": True,
            "finished_shards": ["0"],
        },
        "wids/index.json": {
            "wids_version": 1,
            "base": "s3://closed/tars/",
            "shardlist": [{"url": "0.tar", "nsamples": 1}],
        },
    }
    store.objects |= {f"closed/{key}": json.dumps(document).encode() for key, document in documents.items()}
    store.objects |= {f"closed/lev/input_ids/data/{name}": b"data" for name in ("zarr.json", "c/0")}
    store.objects |= {"closed/mds/shard.00000.mds": b"data", "closed/tars/0.tar": archive({"0.txt": b"x"})}
    store.fault = faults.when(lambda request: store.find(request.key) is None, faults.s3_error(403, "AccessDenied"))
    for corpus, count in {store.url("closed/mds/"): 2, "s3://closed/mds/": 2, "s3://closed/lev/": 3}.items():
        done = daemon.cli("prefetch", corpus)
        assert done.returncode == 0 and f"{count} files" in done.stdout + done.stderr, done
    assert rangefetch.TarDataset("s3://closed/wids/index.json", client=daemon.client())[0]["txt"] == b"x"
    assert "AccessDenied" in daemon.cli("prefetch", "s3://closed/none/").stderr
    store.fault = None
