import re

import pytest


def test_it_prints_each_setting_with_its_origin_and_no_secret(node):
    (tokens := node.folder / "tokens").write_text("SECRET-1\nSECRET-2\n")
    (file := node.folder / "config.toml").write_text(
        f"""
        max_size = "1TiB"
        deadline = "1m"
        token_file = "{tokens}"
        parent = "http://x:SECRET@parent.invalid:7460"
        [sources.web]
        url = "https://user:SECRET@data.invalid/corpus?sig=SECRET"
        headers = {{ Authorization = "SECRET" }}
        mirrors = [{{ url = "s3://backup", endpoint = "https://a:SECRET@s3.invalid", anonymous = true }}]
        [sources.other]
        url = "simplecache::ftp://user:SECRET@ftp.invalid/"
        options = {{ password = "SECRET" }}
        """
    )
    done = node.cli("config", "--config", file, "--deadline", "90", env={"RANGEFETCH_ALLOW": "s3://a"})
    rows = [tuple(re.split(" {2,}", line)) for line in done.stdout.splitlines()]
    assert done.returncode == 0 and "SECRET" not in done.stdout
    assert set(rows) >= {
        ("max_size", "the config file", "1.0 TiB"),
        ("deadline", "--deadline", "1.5m"),
        ("revalidate", "default", "5m"),
        ("allow", "RANGEFETCH_ALLOW", "s3://a"),
        ("tokens", "the token file", "2 tokens, not shown"),
        (
            "sources.web",
            "the config file",
            "https://data.invalid/corpus/; not shown: header Authorization, login, query",
        ),
    }
    assert not node.cache_dir.exists()


def test_it_refuses_what_serve_would(node):
    for flags, words in (
        (["--max-size", "500"], "has no unit"),
        (["--ca-file", __file__], "--ca-file"),
        (["--group", "no-such-group"], "--group"),
        (["--tls-listen", ":0", "--tls-cert", __file__, "--tls-key", __file__], "not a PEM certificate"),
    ):
        done = node.cli("config", *flags)
        assert (done.returncode, done.stdout) == (2, "") and words in done.stderr


@pytest.mark.parametrize("workers", ["1", "2"])
def test_it_shows_the_running_daemons_settings_as_a_reload_left_them(start_daemon, workers):
    secret = {"RANGEFETCH_TOKEN": "SECRET"}
    daemon = start_daemon("--workers", workers, config='deadline = "1m"\nallow = ["s3://old"]', env=secret)
    (daemon.folder / "config.toml").write_text('deadline = "2m"\nmax_size = "1TiB"')
    assert daemon.cli("reload").returncode == 0
    done = daemon.cli("config", "--running", env={"RANGEFETCH_REVALIDATE": "1s"})
    assert done.returncode == 0 and "SECRET" not in done.stdout
    assert {tuple(re.split(" {2,}", line)) for line in done.stdout.splitlines()} >= {
        ("max_size", "the config file", "1.0 TiB"),
        ("deadline", "the config file", "1m"),
        ("revalidate", "default", "5m"),
        ("allow", "default", "none"),
        ("listen", "--listen", f"127.0.0.1:{daemon.port}"),
        ("workers", "--workers", workers),
        ("tokens", "RANGEFETCH_TOKEN", "1 token, not shown"),
    }


def test_the_running_daemons_settings_need_a_daemon_and_no_other_flag(node):
    assert node.cli("config", "--running").returncode == 1
    done = node.cli("config", "--running", "--max-size", "1GiB")
    assert done.returncode == 2 and "--max-size" in done.stderr


def test_serve_and_run_say_at_their_start_which_cache_folder_they_cannot_use(start_daemon, node):
    (blocked := node.folder / "file").touch()
    words = f"Nothing new is cached in {blocked}/cache: {blocked}/cache/rangefetch-store cannot be used: Not a dir"
    daemon = start_daemon("--cache-dir", blocked / "cache")
    daemon.wait_for_line(f"Cache: {daemon.cache_dir}, up to")
    daemon.wait_for_line(words)
    done = node.cli("run", "--cache-dir", blocked / "cache", "--", "true")
    assert done.returncode == 0 and f"rangefetch: {words}" in done.stderr
