"""Real loaders after `rangefetch prefetch`, or with it running just ahead of them."""

import json

from tests.loaders import readers
from tests.loaders.corpora import SEQUENCE
from tests.loaders.processes import run
from tests.loaders.test_olmo_plan import save_olmo_config, train_olmo
from tests.support.jobs import MiB, ended, shards


def test_olmo_and_webdataset_finish_an_epoch_after_a_restart_with_the_origin_off(
    olmo_corpus, tar_corpus, faulty, start_daemon, tmp_path
):
    daemon = start_daemon("--revalidate", "1s")
    parts = [faulty.url(f"{olmo_corpus.key}/{name}") for name in olmo_corpus.names("*.npy")]
    config = save_olmo_config(tmp_path, {"paths": parts}, SEQUENCE, batch=4)
    tars = f"{tar_corpus.key}/shard-{{000000..000003}}.tar"
    done = daemon.cli("prefetch", config, f"{faulty.base}/{tars}")
    assert done.returncode == 0, done.stderr

    faulty.stop()
    daemon.restart()
    steps = run(train_olmo, config, 0, 1, env={"http_proxy": daemon.base})
    assert sorted(row for step in steps for row in step) == sorted(olmo_corpus.samples)
    samples = run(readers.webdataset, daemon.address(faulty.base) + tars)
    assert sorted(samples, key=lambda sample: sample["__key__"]) == tar_corpus.samples


def test_a_plan_follows_olmo_through_twice_the_cache(origin, start_daemon, tmp_path):
    daemon = start_daemon("--max-size", "4MiB")
    config = save_olmo_config(tmp_path, {"paths": list(shards(origin, 3, 60 * MiB))}, SEQUENCE, batch=16)
    flags = "--steps", 64, "--ranks", 1, "--world-size", 2, "--follow", "--detach", "--json"
    plan = json.loads(daemon.cli("prefetch", config, *flags).stdout)
    followed = run(train_olmo, config, 1, 2, steps=64, env={"http_proxy": daemon.base})
    plan = ended(daemon, plan["id"])
    assert plan["state"] == "done"
    assert 4 * MiB < plan["fetched_bytes"] <= origin.bytes_sent <= 1.2 * 8 * MiB
    assert followed == run(train_olmo, config, 1, 2, steps=64)
