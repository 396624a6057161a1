import hashlib
import json
import os
import random
import signal
import sys
import tempfile
import threading
from contextlib import contextmanager

import pytest
import yaml
from click.testing import CliRunner

from rangefetch.cli.prefetch import prefetch
from rangefetch.ranges import PAGE
from tests.support import faults, forks
from tests.support.jobs import MiB, call, shards
from tests.support.waiting import wait_until


@contextmanager
def running(daemon, *arguments):
    """Yields the process, and a function that gives all that it has printed so far."""
    command = [sys.executable, "-m", "rangefetch", *map(str, arguments)]
    with tempfile.TemporaryFile() as out, tempfile.TemporaryFile() as err, open(os.devnull) as nothing:
        process = forks.Fork(command, daemon.environment, (nothing, out, err))
        try:
            yield process, lambda: [os.pread(file.fileno(), MiB, 0).decode() for file in (out, err)]
        finally:
            process.kill()
            process.wait()


def held_after_sizing(origin):
    go = threading.Event()
    origin.fault = faults.when(lambda request: request.span(1 << 40)[0] > 0, faults.hold(go))
    return go


def fetching(daemon):
    return wait_until(lambda: [job for job in daemon.status()["jobs"] if job["phase"] == "fetching"])[0]


def test_it_finishes_the_rest_and_lists_each_failure(origin, daemon):
    files = shards(origin, 2, MiB)
    origin.add("denied", b"x")
    origin.fault = faults.on_path("denied", faults.status(403))
    listed = [*files, origin.url("missing") + "?key=hunter2", origin.url("denied")]
    done = daemon.cli("prefetch", "-", input="\n".join(listed))
    assert (done.returncode, done.stdout) == (1, "Prefetched 2 of 4 files (2.0 MiB); 2 failed.\n")
    assert "missing?...: 404" in done.stderr and "denied: 403" in done.stderr
    assert daemon.wait_for_line("missing?...", "404")
    assert "hunter2" not in done.stderr + daemon.log
    origin.stop()
    assert all(daemon.get(url).body == content[:] for url, content in files.items())


def test_a_dry_run_and_a_refusal_give_the_numbers_and_fetch_a_page_of_each_file(origin, start_daemon):
    daemon, _ = start_daemon("--max-size", "10MiB"), shards(origin, 3, 4 * MiB)
    dry = daemon.cli("prefetch", origin.base + "/part-{0..1}", "--dry-run", "--pin", "x")
    assert dry.returncode == 0
    assert dry.stdout.startswith("Would prefetch 2 files (8.0 MiB): 0 B already cached, 8.0 MiB to fetch")
    assert call(daemon, "GET", "/-/jobs") == {"jobs": [], "plans": [], "pins": []}
    refused = daemon.cli("prefetch", origin.base + "/part-{0..2}")
    assert refused.returncode == 1
    assert "does not fit: 12.0 MiB" in refused.stderr and "--max-size is 10.0 MiB" in refused.stderr
    assert {request.span(4 * MiB) for request in origin.requests} == {(0, PAGE)}


def test_an_indexs_sizes_and_digests_are_checked(origin, daemon):
    data = random.Random(0).randbytes(100_000)
    sound = {"nsamples": 1, "filesize": len(data), "md5sum": hashlib.md5(data).hexdigest()}
    for name, content in ("good", data), ("short", data[:-1]), ("rotten", data[::-1]):
        origin.add(f"{name}.tar", content)
    shardlist = [sound | {"url": f"{name}.tar"} for name in ("good", "short", "rotten")]
    index = {"__kind__": "wids-shard-index-v1", "wids_version": 1, "shardlist": shardlist}
    done = daemon.cli("prefetch", origin.add("index.json", json.dumps(index).encode()), "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["ok"], result["files"], result["failures"]) == (1, False, 4, 2)
    assert "short.tar: it has 99,999 bytes, but its index says 100,000" in result["errors"][0]
    assert "rotten.tar" in result["errors"][1] and sound["md5sum"] in result["errors"][1]


def olmo_config(folder, paths):
    config = {
        "global_train_batch_size": 8,
        "model": {"max_sequence_length": 4096, "vocab_size": 100, "embedding_size": 128},
        "data": {"memmap_dtype": "uint32", "paths": list(paths)},
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config))
    return folder / "config.yaml"


def test_check_scans_a_bare_list_of_shards_with_one_download(origin, daemon):
    url = origin.add("tokens.npy", b"\7\0" * 99_999 + b"\x09\0")
    done = daemon.cli("prefetch", url, "--check", "--dtype", "uint16", "--vocab-size", "9")
    assert done.returncode == 1 and "id-outside-vocabulary" in done.stdout
    assert origin.bytes_sent < 1.1 * 200_000
    assert daemon.cli("prefetch", url, "--check", "--dtype", "uint16", "--vocab-size", "10").returncode == 0


def test_check_finds_bad_tokens_in_the_cached_bytes(origin, daemon, tmp_path):
    config = olmo_config(tmp_path, shards(origin, 1, 4 * PAGE))
    done = daemon.cli("prefetch", config, "--check", "--json")
    result = json.loads(done.stdout)
    assert (done.returncode, result["failures"], result["check"]["ok"]) == (1, 0, False)
    assert result["check"]["findings"][0]["file"] == origin.url("part-0")


def test_steps_pin_every_file_of_the_run_and_a_share_takes_its_part(origin, daemon, tmp_path):
    config = olmo_config(tmp_path, shards(origin, 12, MiB))
    done = daemon.cli("prefetch", config, "--steps", 1, "--share", "0/2", "--world-size", 2, "--pin", "run")
    assert done.stdout.startswith("Prefetched 12 files (64.0 KiB)"), done.stderr
    assert call(daemon, "GET", "/-/jobs")["pins"][0]["files"] == 12
    assert daemon.cli("prefetch", config, "--share", "1/4").stdout.startswith("Prefetched 3 files (3.0 MiB)")


def test_follow_sends_its_plan_again_after_a_restart_and_ends_with_the_run(origin, daemon, tmp_path):
    files = shards(origin, 1, 16 * PAGE)
    with running(daemon, "prefetch", olmo_config(tmp_path, files), "--follow") as (command, printed):
        for restart in True, False:
            wait_until(lambda: [plan for plan in call(daemon, "GET", "/-/jobs")["plans"] if plan["reads"] == 16])
            if restart:
                daemon.restart()
        wait_until(lambda: origin.bytes_sent >= 16 * PAGE)
        daemon.get(*files)
        command.wait(60)
        out, err = printed()
        assert command.returncode == 0 and ": done, after fetching" in out, err


def test_a_detached_job_is_listed_followed_and_cancelled(origin, daemon):
    go, (one, two) = held_after_sizing(origin), shards(origin, 2, MiB)
    first, second = (json.loads(daemon.cli("prefetch", url, "--detach", "--json").stdout) for url in (one, two))
    assert first["ok"] and first["state"] == "running"
    assert daemon.cli("jobs", "--cancel").returncode == 2
    assert "was cancelled" in daemon.cli("jobs", "--cancel", second["id"]).stderr
    with running(daemon, "jobs", "--follow", first["id"]) as (following, printed):
        go.set()
        following.wait(60)
        assert printed()[0] == "Prefetched 1 file (1.0 MiB).\n"
        assert following.returncode == 0
    rows = [line.split()[:2] for line in daemon.cli("jobs").stdout.splitlines()]
    assert rows == [["ID", "STATE"], [first["id"], "done"], [second["id"], "cancelled"]]
    assert "there is no job 'x y'" in daemon.cli("jobs", "x y").stderr


@pytest.mark.parametrize("query", ["", "?signature=hunter2"])
def test_the_command_sits_out_a_restart(origin, daemon, query):
    go, ((url, content),) = held_after_sizing(origin), shards(origin, 1, MiB).items()
    with running(daemon, "prefetch", url + query) as (command, printed):
        fetching(daemon)
        daemon.kill()
        go.set()
        daemon.start()
        command.wait(60)
        out, err = printed()
        assert command.returncode == 0 and out.startswith("Prefetched 1 file (1.0 MiB)"), err
    origin.stop()
    assert daemon.get(url + query).body == content[:]


def test_an_interrupt_cancels_the_job(origin, daemon):
    go = held_after_sizing(origin)
    with running(daemon, "prefetch", *shards(origin, 1, MiB)) as (command, printed):
        fetching(daemon)
        command.send_signal(signal.SIGINT)
        command.wait(60)
        assert "Traceback" not in printed()[1]
        assert command.returncode != 0
    assert [job["state"] for job in daemon.status()["jobs"]] == ["cancelled"]
    go.set()


def test_without_a_daemon_it_fills_the_cache_for_the_next_one_but_cannot_detach(origin, daemon):
    ((url, content),) = shards(origin, 1, MiB).items()
    daemon.stop()
    assert "--detach needs a running daemon" in daemon.cli("prefetch", url, "--detach").stderr
    done = daemon.cli("prefetch", url, "--pin", "run", env={"RANGEFETCH_MIN_FREE": "0"})
    assert done.returncode == 0, done.stderr
    origin.stop()
    assert daemon.start().get(url).body == content[:]
    assert [pin["name"] for pin in call(daemon, "GET", "/-/jobs")["pins"]] == ["run"]


def test_without_a_daemon_two_commands_take_turns(origin, daemon):
    files, go = shards(origin, 2, MiB), held_after_sizing(origin)
    daemon.stop()
    daemon.env["RANGEFETCH_MIN_FREE"] = "0"
    with running(daemon, "prefetch", origin.url("part-0")) as (first, _):
        wait_until(lambda: origin.requests)
        with running(daemon, "prefetch", origin.url("part-1")) as (second, printed):
            assert "Waiting for another prefetch" in wait_until(lambda: printed()[1])
            go.set()
            assert (first.wait(120), second.wait(120)) == (0, 0)
    origin.stop()
    daemon.start()
    assert all(daemon.get(url).body == content[:] for url, content in files.items())


@pytest.mark.parametrize(
    ("flags", "complaint"),
    [
        ("--pin-for 1d", "needs --pin"),
        ("--pin a --pin-for soon", "not a duration"),
        ("--limit-rate 0", "more than 0"),
        ("--limit-rate fast", "not a size"),
        ("--dry-run --detach", "do not go together"),
        ("--follow --pin a", "do not go together"),
        ("--steps 3 --check", "do not go together"),
        ("--vocab-size 9", "needs --check"),
    ],
)
def test_wrong_usage_is_named(flags, complaint):
    result = CliRunner().invoke(prefetch, ["corpus.txt", *flags.split()])
    assert result.exit_code == 2 and complaint in result.output
