import re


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
