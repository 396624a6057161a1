import contextlib
import json
import os
import sys
from urllib.parse import quote

import pytest

from tests.check.datasets import VOCABULARY, check, codes, tokens, write_mds, write_wids
from tests.support import faults, forks
from tests.support.environment import clean_environment

LFS = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"0" * 64 + b"\nsize 12345\n"
BAD = {"empty.npy": b"", "lfs.npy": LFS, "page.npy": faults.html()}
MiB = 1 << 20


def run(*arguments, env=None, **options):
    command = [sys.executable, "-m", "rangefetch", "check", *map(str, arguments)]
    done = forks.run(command, env=env or dict(os.environ), text=True, **options)
    assert "Traceback" not in done.stderr
    return done


def through(daemon):
    return lambda: contextlib.nullcontext(daemon.client())


def test_the_summary_names_file_place_values_and_cure(tmp_path):
    ids = tokens(1000, "uint16")
    ids.tofile(tmp_path / "good.npy")
    ids[77] = 50276
    ids.tofile(tmp_path / "bad [red]\x1b.npy")
    done = run(tmp_path, "--dtype", "uint16", "--vocab-size", 50272)
    assert done.returncode == 1
    for said in (
        r"bad [red]\x1b.npy, token 77",
        "0 to 50271",
        "50276",
        "enlarge the embedding",
        "1 sound, 1 error.",
    ):
        assert said in done.stdout
    assert run("-", "--vocab-size", 50272, input=f"{tmp_path}/good.npy\n").returncode == 0


def test_json_holds_every_finding_and_the_summary_only_some(tmp_path):
    index = write_mds(tmp_path)
    index.write_text(index.read_text()[:-9])
    arguments = (index, f"{tmp_path}/{{1..30}}.npy")
    done = run(*arguments, "--json")
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"], report["files"], report["sound"]) == (1, False, 30, 0)
    assert [finding["code"] for finding in report["findings"]] == ["bad-index"] + ["missing"] * 30
    assert "10 more of [missing]" in run(*arguments).stdout


@pytest.mark.parametrize(
    "arguments",
    [("--dtype", "float32"), ("--vocab-size", "0"), ("--structure-only", "--vocab-size", "9"), ("--repair",)],
)
def test_wrong_usage_exits_with_2(arguments):
    assert run("a.npy", *arguments).returncode == 2


def test_what_is_not_data_gets_the_same_finding_near_and_far(start_daemon, start_origin, tmp_path):
    for name, data in BAD.items():
        (tmp_path / name).write_bytes(data)
    origin, daemon = start_origin(folder=tmp_path), start_daemon("--deadline", "1.5s")
    expected = ["error empty", "error lfs-pointer", "error html-page", "error missing"]
    assert codes(check(f"{tmp_path}/{{empty,lfs,page,gone}}.npy")) == expected
    assert codes(check(*map(origin.url, [*BAD, "gone.npy"]), connect=through(daemon))) == expected


def test_an_unreadable_shard_is_a_finding_without_its_secrets(start_daemon, origin):
    origin.fault = faults.chain(faults.status(503), faults.on_path("denied*", faults.status(403)))
    urls = (f"{origin.url(name)}?token=hunter2" for name in ("denied.npy", "down.npy"))
    done = start_daemon("--deadline", "1s").cli("check", *urls, "--json")
    findings = json.loads(done.stdout)["findings"]
    assert [finding["code"] for finding in findings] == ["unreadable"] * 2
    assert "403" in findings[0]["found"] and "hunter2" not in done.stdout + done.stderr


def test_structure_costs_little_and_digests_and_a_scan_share_one_pass(start_daemon, start_origin, tmp_path):
    write_mds(tmp_path, [tokens(60_000, seed=number) for number in range(200)])
    size = (tmp_path / "shard.mds").stat().st_size
    origin, connect = start_origin(folder=tmp_path), through(start_daemon("--max-size", "16MiB"))
    assert check(origin.url("index.json"), connect=connect, structure_only=True).sound == 1
    assert origin.bytes_sent < MiB
    assert check(origin.url("index.json"), connect=connect, vocab_size=VOCABULARY).tokens == 12_000_000
    assert size <= origin.bytes_sent < 1.5 * size


def test_a_wids_copy_fetched_through_the_daemon_is_repaired(module_daemon, start_origin, tmp_path):
    write_wids(tmp_path / "data")
    origin = start_origin(folder=tmp_path)
    os.mkdir(cache := tmp_path / "cache")
    urls = (origin.url("data/0.tar"), module_daemon.address(origin.url("data/1.tar")))
    copies = [cache / quote(url, safe="+-") for url in urls]
    for copy in copies:
        copy.write_bytes(faults.html())
    arguments = ("check", origin.url("data/index.json"))
    assert module_daemon.cli(*arguments, env={"WIDS_CACHE": str(cache)}).returncode == 1
    done = module_daemon.cli(*arguments, "--wids-cache", cache, "--repair")
    assert done.returncode == 0 and "2 repaired" in done.stdout
    assert [copy.read_bytes() for copy in copies] == [(tmp_path / f"data/{n}.tar").read_bytes() for n in (0, 1)]


def test_a_url_is_checked_with_no_daemon_running(origin, short_path):
    url = origin.add("a.npy", tokens(1000, "uint16").tobytes())
    done = run(url, "--vocab-size", VOCABULARY, env=clean_environment(short_path, {"RANGEFETCH_MIN_FREE": "0"}))
    assert done.returncode == 0 and "Scanned 1,000 tokens" in done.stdout
