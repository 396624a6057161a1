"""Users' checkpoints depend on these values. If a change makes a test fail, undo the change."""

import json

import xxhash

import rangefetch
from rangefetch import BatchSampler, Mixture
from tests.datasets.labelled import labelled
from tests.formats.archives import archive


def small_mixture():
    return Mixture([range(5), range(100, 103), range(200, 1200)], [0.5, 0.3, 0.2], length=40, seed=7)


def test_a_mixture_s_items():
    assert list(small_mixture())[:20] == [
        102,
        1,
        517,
        3,
        101,
        4,
        0,
        1194,
        2,
        100,
        102,
        0,
        3,
        688,
        100,
        4,
        2,
        101,
        1,
        1142,
    ]


def test_a_sampler_s_batches():
    small = BatchSampler(range(10), 4, seed=1, steps=6)
    assert list(small) == [[8, 2, 5, 4], [9, 7, 1, 0], [3, 6, 4, 1], [0, 5, 7, 8], [2, 6, 9, 3], [9, 0, 3, 5]]
    large = BatchSampler(range(10**11), 1024, seed=1, rank=200, world_size=256, start_step=50_000_000)
    assert next(iter(large)) == [26103373076, 82690618325, 19668983571, 90663788484]


def test_a_sampler_s_batches_of_a_mixture():
    small = BatchSampler(small_mixture(), 8, seed=-2, rank=1, world_size=2, start_step=3, steps=4)
    assert list(small) == [[13, 29, 21, 36], [32, 33, 30, 39], [4, 6, 5, 21], [12, 2, 10, 11]]
    weights = [1 / (number + 1) for number in range(14)]
    large = Mixture(labelled([7**number for number in range(14)]), weights, length=10**12, seed=2**65)
    items = [large.__getitems__(batch) for batch in BatchSampler(large, 1000, seed=3, start_step=10**9 - 2, steps=4)]
    assert xxhash.xxh64_hexdigest(json.dumps(items).encode()) == "71a936ccbfa08a4f"


def test_a_state_of_format_1(start_daemon, s3_origin):
    s3_origin.add("bucket/web/0.bin", bytes(400))
    s3_origin.add("bucket/web/1.bin", bytes(200))
    s3_origin.add("bucket/images/0.tar", archive({"a.jpg": b"1", "b.jpg": b"2"}))
    client = start_daemon(env=s3_origin.aws_environment).client()
    web = rangefetch.TokenDataset("s3://bucket/web/", 10, "uint16", client=client)
    data = Mixture([web, rangefetch.TarDataset("s3://bucket/images/", client=client), range(3)], [0.7, 0.2, 0.1])
    sampler = BatchSampler(data, 4, micro_batch_size=2)
    expected = list(sampler)[7:]
    sampler.load_state_dict(
        {
            "format": 1,
            "step": 3,
            "micro_batches": 1,
            "world_size": 1,
            "micro_batch_size": 2,
            "global_batch_size": 4,
            "seed": 0,
            "shuffle": True,
            "dataset.length": 35,
            "dataset.weights": "7:2:1",
            "dataset.seed": 0,
            "dataset.parts[0].length": 30,
            "dataset.parts[0].shards": "2 from s3://bucket/web/0.bin on, hash 1092f1512494ab93",
            "dataset.parts[0].sequence_length": 10,
            "dataset.parts[0].stride": 10,
            "dataset.parts[0].offset": 0,
            "dataset.parts[0].dtype": "uint16",
            "dataset.parts[1].length": 2,
            "dataset.parts[1].shards": "1 from s3://bucket/images/0.tar on, hash 2a8f15cfe084b664",
            "dataset.parts[2].length": 3,
        }
    )
    assert list(sampler) == expected
