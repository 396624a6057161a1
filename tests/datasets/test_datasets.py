import io
import itertools
import json
import multiprocessing
import pickle
import subprocess
import sys
import threading

import numpy as np
import pytest

import rangefetch
from rangefetch import Invalid, NotFound, ObjectChanged
from rangefetch.client import indexes
from tests.formats.archives import archive
from tests.support import faults
from tests.support.waiting import wait_until

numbers = itertools.count()


@pytest.fixture
def client(module_daemon):
    return module_daemon.client()


@pytest.fixture
def add(origin):
    """Adds an object in a folder of this test's own, and returns its URL."""
    folder = f"set{next(numbers)}"
    return lambda name, content: origin.add(f"{folder}/{name}", content)


def saved(array):
    file = io.BytesIO()
    np.save(file, array)
    return file.getvalue()


def shard(first, count):
    return archive(
        {f"{n:04}.{kind}": f"{kind} {n}".encode() for n in range(first, first + count) for kind in ("jpg", "txt")}
    )


def wids_index(add, shards, **more):
    listed = [{"url": name, "nsamples": count} for name, count in shards.items()]
    return add("index.json", json.dumps({"wids_version": 1, "shardlist": listed, **more}).encode())


def contents(samples):
    return [(sample["__key__"], sample["jpg"], sample["txt"]) for sample in samples]


def expected(order):
    return [(f"{n:04}", b"jpg %d" % n, b"txt %d" % n) for n in order]


# Tokens


def test_sequences_run_through_the_shards_without_their_tails(client, add):
    tokens = np.arange(100, dtype="uint16")
    raw = add("raw.npy", tokens[:25].tobytes())
    others = [
        add("short", tokens[:9].tobytes()),
        add("empty", b""),
        add("rows.npy", saved(tokens[40:60].reshape(4, 5).astype(">u2"))),
    ]
    dataset = rangefetch.TokenDataset([raw, *others, raw], 10, "uint16", client=client)
    rows = [list(range(start, start + 10)) for start in (0, 10, 40, 50, 0, 10)]
    assert [row.tolist() for row in dataset] == rows
    assert [row.tolist() for row in dataset.__getitems__([np.uint8(3), -1, 3])] == [
        rows[3],
        rows[-1],
        rows[3],
    ]
    assert all(row.flags.writeable and row.dtype == np.uint16 for row in dataset)
    for index in 6, -7:
        with pytest.raises(IndexError, match="of 6 items"):
            dataset[index]
    with pytest.raises(TypeError):
        dataset[1.0]


def test_shards_are_sized_together(client, origin, add):
    release = threading.Event()
    urls = [add(f"{number:03}.npy", bytes([number]) * 8) for number in range(200)]
    origin.fault = faults.hold(release)
    opener = threading.Thread(target=lambda: (wait_until(lambda: origin.active >= 8), release.set()))
    opener.start()
    dataset = rangefetch.TokenDataset(urls[0].replace("000.npy", "{000..199}.npy"), 8, "uint8", client=client)
    opener.join()
    assert release.is_set()
    assert [row[0] for row in dataset.__getitems__(range(200))] == list(range(200))
    assert len(origin.requests) <= 400


def test_a_sequence_past_4_gib_is_found_by_a_narrow_index(client, origin):
    content = origin.add_virtual("six.npy", 6 << 30)
    dataset = rangefetch.TokenDataset(origin.url("six.npy"), 4096, "uint32", client=client)
    assert dataset[np.int32(300_000)].tobytes() == content[300_000 * 16384 : 300_001 * 16384]


def test_bad_token_shards_are_refused_by_name(client, add):
    good = add("good.npy", saved(np.arange(20, dtype="uint16")))
    for shards, length, error, message in [
        ([], 4, Invalid, "at least one shard"),
        ([good, 3], 4, Invalid, "not as int"),
        ("/data/local.npy", 4, Invalid, "not a URL"),
        (good + "{0..99999999999}", 4, Invalid, "limit"),
        (good, 0, Invalid, "sequence_length"),
        (good, 21, Invalid, "the longest has 20"),
        ([good, good + ".gone"], 4, NotFound, r"good\.npy\.gone"),
        ([good, add("raw", bytes(8))], 4, Invalid, "raw: .*dtype"),
        ([good, add("wide", saved(np.arange(9, dtype="uint32")))], 4, Invalid, "wide holds uint32"),
        (add("f", saved(np.ones((4, 4), order="F"))), 4, Invalid, "Fortran"),
    ]:
        with pytest.raises(error, match=message):
            rangefetch.TokenDataset(shards, length, client=client)


def test_a_worker_never_reads_a_replaced_shard_by_the_old_layout(start_daemon, add):
    daemon = start_daemon("--revalidate", "0", "--deadline", "1.5s")
    url = add("a.npy", bytes(100_000))
    sent = pickle.dumps(rangefetch.TokenDataset(url, 10, "uint8", client=daemon.client()))
    add("a.npy", saved(np.ones(100_000, "uint8")))
    assert daemon.client().size(url) == 100_128
    with pytest.raises(ObjectChanged):
        pickle.loads(sent)[9000]


# Tars


def test_samples_come_from_a_list_of_patterns(client, add):
    urls = [
        add(f"{number}.tar", shard(first, count)) for number, (first, count) in enumerate([(0, 70), (0, 0), (70, 3)])
    ]
    dataset = rangefetch.TarDataset([urls[0], urls[1].replace("1.tar", "{1..2}.tar")], client=client)
    assert contents(dataset) == expected(range(73))
    assert contents(dataset.__getitems__([72, 0, 33, 0])) == expected([72, 0, 33, 0])
    assert dataset[-1] == {"__key__": "0072", "__url__": urls[2], "jpg": b"jpg 72", "txt": b"txt 72"}


def test_a_wids_index_is_all_that_is_read_at_the_start(client, origin, add):
    for number in range(3):
        add(f"{number}.tar", shard(5 * number, 5))
    dataset = rangefetch.TarDataset(wids_index(add, {f"{number}.tar": 5 for number in range(5000)}), client=client)
    assert len(dataset) == 25_000
    assert not [request for request in origin.requests if request.key.endswith(".tar")]
    assert contents(dataset.__getitems__([14, 0, 7])) == expected([14, 0, 7])


def test_the_base_of_an_index_is_used_when_no_shard_lies_beside_it(client, add):
    base = add("elsewhere/a.tar", shard(0, 2)).removesuffix("/a.tar")
    assert contents(rangefetch.TarDataset(wids_index(add, {"a.tar": 2}, base=base), client=client)) == expected([0, 1])


@pytest.mark.parametrize(
    ("data", "found"),
    [(shard(0, 3), 3), (shard(0, 6), 6), (shard(0, 5)[:4096], 2), (shard(0, 5)[:4700], 2)],
    ids=["fewer", "more", "cut between samples", "cut in a sample"],
)
def test_a_wrong_count_names_the_shard_and_both_numbers(client, add, data, found):
    add("good.tar", shard(0, 2))
    add("bad.tar", data)
    dataset = rangefetch.TarDataset(wids_index(add, {"good.tar": 2, "bad.tar": 5}), client=client)
    for _ in range(2):
        with pytest.raises(Invalid, match=rf"bad\.tar: the index says 5 samples, but the shard has {found}\."):
            dataset[2]
    assert contents([dataset[1]]) == expected([1])


def test_a_cut_inside_the_last_sample_is_an_error_though_the_count_is_right(client, add):
    url = add("a.tar", shard(0, 2)[:3586])
    with pytest.raises(Invalid, match="truncated"):
        rangefetch.TarDataset(wids_index(add, {"a.tar": 2}), client=client)[1]
    with pytest.raises(Invalid, match="truncated"):
        rangefetch.TarDataset(url, client=client)


def test_litter_is_left_out_and_a_repeated_extension_is_refused(client, add):
    names = ["._a.jpg", "v1.0/a.seg.PNG", "v1.0/._a.txt", ".DS_Store", "v1.0/a.txt", "b.jpg", "b.JPG"]
    url = add("a.tar", archive({name: name.encode() for name in names}))
    dataset = rangefetch.TarDataset(url, client=client)
    assert dataset[0] == {
        "__key__": "v1.0/a",
        "__url__": url,
        "seg.png": b"v1.0/a.seg.PNG",
        "txt": b"v1.0/a.txt",
    }
    with pytest.raises(Invalid, match="sample 'b' has 'jpg' twice"):
        dataset[1]
    with pytest.raises(Invalid, match="no sample"):
        rangefetch.TarDataset(add("b.tar", archive({"README": b""})), client=client)


def test_samples_are_right_when_indexes_do_not_fit_in_memory(client, add, monkeypatch):
    monkeypatch.setattr(indexes, "MEMORY", 0)
    dataset = rangefetch.TarDataset([add(f"{n}.tar", shard(2 * n, 2)) for n in range(10)], client=client)
    order = [*range(0, 20, 2), *range(1, 20, 2)]
    assert contents(dataset.__getitems__(order)) == expected(order)


def test_a_transform_or_a_subclass_shapes_batches_too(client, add):
    class Keys(rangefetch.TarDataset):
        def __getitem__(self, index):
            return super().__getitem__(index)["__key__"]

    url = add("a.tar", shard(0, 3))
    transformed = rangefetch.TarDataset(url, transform=lambda sample: sample["__key__"], client=client)
    assert transformed.__getitems__([2, 0]) == Keys(url, client=client).__getitems__([2, 0]) == ["0002", "0000"]


# Both


def test_a_sampler_is_turned_into_ranges_lazily(client, add, monkeypatch):
    monkeypatch.setattr(rangefetch.Client, "prefetch", lambda _, ranges: ranges, raising=False)
    tokens = rangefetch.TokenDataset(url := add("a.npy", saved(np.zeros(40, "uint16"))), 10, client=client)
    ranges = tokens.prefetch(itertools.cycle([3, [0, np.int8(1)], np.array([2])]))
    assert list(itertools.islice(ranges, 5)) == [(url, 128 + 20 * index, 20) for index in (3, 0, 1, 2, 3)]
    samples = rangefetch.TarDataset(add("a.tar", shard(0, 3)), client=client)
    data = client.read(*next(samples.prefetch(itertools.repeat(1))))
    assert (data[:5], data[-5:]) == (b"jpg 1", b"txt 1")


@pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")
@pytest.mark.parametrize("start_method", ["fork", "spawn"])
def test_datasets_work_in_other_processes(client, add, start_method):
    tokens = rangefetch.TokenDataset(add("a.npy", bytes(range(40))), 2, "uint8", client=client)
    samples = rangefetch.TarDataset(add("a.tar", shard(0, 20)), client=client)
    with multiprocessing.get_context(start_method).Pool(2) as pool:
        assert [row[0] for row in pool.map(tokens.__getitem__, range(20))] == list(range(0, 40, 2))
        assert contents(pool.map(samples.__getitem__, range(20))) == expected(range(20))


def test_datasets_use_the_default_daemon_and_need_no_torch(module_daemon, add):
    program = "import sys, rangefetch; print(rangefetch.TarDataset(sys.argv[1])[1]['txt'], 'torch' in sys.modules)"
    command = [sys.executable, "-c", program, add("a.tar", shard(0, 2))]
    assert subprocess.check_output(command, env=module_daemon.environment, text=True) == "b'txt 1' False\n"


def test_an_index_that_is_taken_for_a_tar_is_called_json(module_daemon, origin):
    url = origin.add("index", b'{"wids_version": 1, "shardlist": []}')
    with pytest.raises(Invalid, match=r"is JSON, not a tar\. A wids index must end in \.json"):
        rangefetch.TarDataset(url, client=module_daemon.client())


@pytest.mark.parametrize(("stride", "offset"), [(None, None), (3, None), (15, 8), (1, 2)])
def test_stride_and_offset_choose_the_sequences(client, add, stride, offset):
    tokens = np.arange(50, dtype="<u2")
    dataset = rangefetch.TokenDataset(
        add("a.bin", tokens.tobytes()), 10, "uint16", stride=stride, offset=offset, client=client
    )
    expected = np.lib.stride_tricks.sliding_window_view(tokens[(offset or 0) // 2 :], 10)[:: stride or 10]
    assert [item.tolist() for item in dataset] == expected.tolist()


@pytest.mark.parametrize("options", [{"stride": 0}, {"offset": -2}, {"offset": 1}, {"offset": 102}])
def test_a_stride_or_an_offset_that_cannot_be_meant_is_refused(client, add, options):
    with pytest.raises(Invalid, match=next(iter(options))):
        rangefetch.TokenDataset(add("a.bin", bytes(100)), 10, "uint16", client=client, **options)


@pytest.mark.parametrize(("magic", "version", "dtype"), [(20240520, 1, "<u2"), (20240801, 7, "<u4")])
def test_an_llmc_header_gives_the_dtype_and_is_no_token(client, add, magic, version, dtype):
    head = np.array([magic, version, 20], "<i4").tobytes().ljust(1024, b"\0")
    dataset = rangefetch.TokenDataset(add("a.bin", head + np.arange(20, dtype=dtype).tobytes()), 10, client=client)
    assert np.concatenate(list(dataset)).tolist() == list(range(20))


def test_a_glob_or_a_prefix_names_the_shards_in_order(start_daemon, s3_origin):
    for name in ("set/b/1.npy", "set/a/0.npy", "set/README.md"):
        s3_origin.add(f"bucket/{name}", saved(np.full(4, ord(name[4]), "<u2")))
    s3_origin.add("bucket/set/0.tar", archive({"0.txt": b"text"}))
    client = start_daemon(env=s3_origin.aws_environment).client()
    for shards in ("s3://bucket/set/", "s3://bucket/set/*/*.npy"):
        assert [item[0] for item in rangefetch.TokenDataset(shards, 4, client=client)] == [ord("a"), ord("b")]
    assert len(rangefetch.TarDataset("s3://bucket/set/", client=client)) == 1
    with pytest.raises(Invalid, match="no file matches"):
        rangefetch.TarDataset("s3://bucket/other/*.tar", client=client)


@pytest.mark.parametrize("pattern", ["{0..1}", "{0,1}"])
def test_a_brace_pattern_over_pinned_files_needs_no_origin(start_daemon, s3_origin, pattern, monkeypatch):
    monkeypatch.setattr("rangefetch.corpus.store._LISTING_TIMEOUT", 0.3)
    s3_origin.objects |= {f"bucket/{number}.tar": shard(number, 1) for number in range(2)}
    daemon, url = start_daemon(env=s3_origin.aws_environment), f"s3://bucket/{pattern}.tar"
    assert daemon.cli("prefetch", url, "--pin", "run").returncode == 0
    s3_origin.fault = faults.status(503)
    assert len(rangefetch.TarDataset(url, client=daemon.client())) == 2


def test_a_tar_that_may_be_cut_is_refused_unless_its_count_is_confirmed(module_daemon, client, add, tmp_path):
    url = add("0.tar", shard(0, 4)[: 4 * 1024])
    with pytest.raises(Invalid, match="may have been cut between two members"):
        rangefetch.TarDataset(url, client=client)
    locked = module_daemon.cli("lock", "--checksums", url, "-o", tmp_path / "data.lock")
    assert "its 2 samples for the whole tar" in locked.stderr
    for confirming in (wids_index(add, {"0.tar": 2}), tmp_path / "data.lock"):
        with pytest.warns(UserWarning, match="may have been cut"):
            assert rangefetch.TarDataset(confirming, client=client)[1]["txt"] == b"txt 1"


def test_the_size_in_an_index_is_enforced(client, add):
    add("0.tar", data := shard(0, 2))
    listed = {"wids_version": 1, "shardlist": [{"url": "0.tar", "nsamples": 2, "filesize": len(data) + 512}]}
    with pytest.raises(Invalid, match=f"but the shard has {len(data):,}"):
        rangefetch.TarDataset(add("index.json", json.dumps(listed).encode()), client=client)[0]
