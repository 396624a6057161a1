import pytest

from rangefetch import Invalid, config
from rangefetch.config_files import load_settings
from rangefetch.units import parse_duration, parse_size

FILE = """\
# A comment
Max-Size = "3 GB"
deadline = 90
allow = ["s3://bucket/data"]

[sources.corpus]
url = "https://a.example/data"
mirrors = ["https://b.example/data"]
headers = { Authorization = "Bearer x" }
"""


def test_a_flag_beats_a_variable_which_beats_the_file():
    file, environ = (
        {"max_size": "1B", "deadline": 1, "revalidate": "1s"},
        {"RANGEFETCH_MAX_SIZE": "2B", "RANGEFETCH_DEADLINE": "2"},
    )
    settings = config.build({"max_size": "3B"}, environ, file)
    assert (settings.max_size, settings.deadline, settings.revalidate) == (3, 2, 1)
    assert str(settings.listen) == "127.0.0.1:7460"
    assert config.build({}, {"RANGEFETCH_LISTEN": "off"}, {"listen": ":1"}).listen is None
    assert config.build({"listen": ":1"}, {"RANGEFETCH_LISTEN": "off"}, {}).listen.port == 1


@pytest.mark.parametrize(("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\r\n"), ("utf-16", "\r\n")])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    (tmp_path / "c.toml").write_bytes(FILE.replace("\n", newline).encode(encoding))
    settings = load_settings({"config": str(tmp_path / "c.toml")})
    assert (settings.max_size, settings.deadline, settings.allow) == (3 * 10**9, 90, ("s3://bucket/data",))
    own, mirror = settings.sources[0].sites
    assert (own.headers, mirror.prefix, mirror.headers) == (
        (("Authorization", "Bearer x"),),
        "https://b.example/data/",
        (),
    )


@pytest.mark.parametrize(
    ("flags", "file", "cause"),
    [
        ({"max_size": "lots"}, "", "--max-size: 'lots' is not a size"),
        ({"min_free": "150%"}, "", "percentage"),
        ({"deadline": "0"}, "", "more than 0"),
        ({"listen": "localhost"}, "", "HOST:PORT"),
        ({"listen": "0.0.0.0:1"}, "", "--allow or --source"),
        ({"listen": "0.0.0.0:1", "allow": ["s3://"]}, "", "token"),
        ({"source": ["s3=s3://b"]}, "", "none of"),
        ({"source": ["https://h/?a=b"]}, "", "NAME=URL"),
        ({"tls_cert": "x"}, "", "go together"),
        ({}, "maxsize = 1", "Did you mean max_size"),
        ({}, "max_size = ", "line 1|end of document"),
        ({}, "[sources.a]\nurl = 5", "url must be text"),
        ({}, "[sources.a]\nurl = 'http://h'\nheaders = {A = \"x\\ny\"}", "one line"),
    ],
)
def test_a_bad_setting_is_refused_by_name(flags, file, cause):
    with pytest.raises(Invalid, match=cause):
        config.build(flags, {}, config.parse_file(file))


def test_sizes_and_durations_are_read_as_people_write_them():
    assert [parse_size(text) for text in ("200GiB", " 1.5 kb", "2M", "7")] == [200 << 30, 1500, 2 << 20, 7]
    assert [parse_duration(text) for text in ("10m", "1h 30m", "500MS", "2")] == [600, 5400, 0.5, 2]


@pytest.mark.parametrize("name", ["max_size", "min_free"])
def test_a_small_size_needs_its_unit(name):
    for number in (1, 500, 1.5, 1_000_000):
        with pytest.raises(Invalid, match="has no unit"):
            config.build({}, {}, {name: number})
    for meant in (0, "500B", 2**30):
        config.build({}, {}, {name: meant})


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("#one", ("#one",)),
        ("\ufeffnew\r\n\r\n  old token \r\n", ("new", "old token")),
        ("# since March\nnew\n#old\n", ("new",)),
        ("new\nold # until May", "line 2 has a title or a remark"),
        ("Token\nnew", "line 1 has a title"),
        ("new\nnaïve", "line 2: a token is"),
        ("# a\n# b", "it has no token"),
        ("# fleet tokens", "it has no token"),
        ("", "it has no token"),
    ],
)
def test_a_token_file_has_one_on_each_line(tmp_path, text, tokens):
    (file := tmp_path / "tokens").write_bytes(text.encode())
    if isinstance(tokens, tuple):
        assert load_settings({"token_file": str(file)}).tokens == tokens
    else:
        with pytest.raises(Invalid, match=tokens):
            load_settings({"token_file": str(file)})


def test_a_user_with_no_home_needs_only_a_cache_folder(monkeypatch, tmp_path):
    def nobody(uid):
        raise KeyError(uid)

    monkeypatch.setattr("pwd.getpwuid", nobody)
    for name in ("HOME", "XDG_CACHE_HOME"):
        monkeypatch.delenv(name, raising=False)
    assert config.build({"cache_dir": str(tmp_path)}, {}, {}).cache_dirs == (tmp_path,)
    with pytest.raises(Invalid, match=r"no home folder.*RANGEFETCH_CACHE_DIR"):
        config.build({}, {}, {})
