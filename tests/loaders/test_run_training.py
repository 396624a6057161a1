"""An unchanged torchrun script under `rangefetch run --data`, on a private bucket."""

import random

from tests.loaders.runs import directly, stored, torchrun, under_run

BATCH = 4096


def training(bucket, steps):
    return torchrun(2, "tests/loaders/programs/train.py", bucket, steps)


def test_two_ranks_train_save_and_resume_as_they_do_without_the_run(minio, node):
    for bucket in ("trained-directly", "trained-under-run"):
        for rank in range(2):
            minio.put(bucket, f"tokens/part-{rank}.bin", random.Random(rank).randbytes(6 * BATCH))
    env = minio.aws_environment | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    directly(node, training("trained-directly", 6), env)
    # `latest` lies among the data, and the cache holds the first run's last version of it.
    data = ["s3://trained-under-run/tokens/"]
    _, first = under_run(node, data, training("trained-under-run", 6), env)
    minio.put("trained-under-run", "tokens/latest", b"2")
    for rank in range(2):
        minio.request("DELETE", f"/trained-under-run/checkpoints/4/losses-{rank}.json")
    _, resumed = under_run(node, data, training("trained-under-run", 6), env)

    expected, found = stored(minio, "trained-directly"), stored(minio, "trained-under-run")
    assert found.keys() == expected.keys()
    # A checkpoint's metadata names its bucket, and has a random id.
    assert [key for key in found if found[key] != expected[key] and not key.endswith(".metadata")] == []
    for report, steps, reads_of_latest in ((first, 6, 3), (resumed, 4, 3)):
        by_rank = {reader["rank"]: reader["read_bytes"] for reader in report["readers"]}
        assert by_rank == dict.fromkeys(range(2), steps * BATCH + reads_of_latest)
        assert report["read_bytes"] == sum(by_rank.values())
    assert first["origin_bytes"] >= 12 * BATCH > resumed["origin_bytes"]
