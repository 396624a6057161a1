"""The Hugging Face hub as an origin, and the hub's own routes on the daemon."""

import json
import random
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

import rangefetch
from rangefetch.origin.stores import hub_urls
from rangefetch.origin.version import Validator, Version
from rangefetch.ranges import PAGE
from tests.support import faults
from tests.support.checksums import flipped
from tests.support.content import Virtual
from tests.support.hub import REFRESH_TOKEN, SIGNATURE, TOKEN, Hub, oid
from tests.support.waiting import wait_until

LARGE, SMALL = Virtual("large", 1 << 30), b'{"small": true}'
PUBLIC = "datasets/org/open/resolve/main/data/a b.npy"
GATED = "datasets/org/gated/resolve/main/a.npy"
FIRST_BYTES = {"Range": "bytes=0-99"}


@pytest.fixture
def hub():
    with Hub() as hub:
        hub.commit("datasets/org/open", {"data/a b.npy": LARGE})
        hub.commit("datasets/org/gated", {"a.npy": LARGE, "index.json": SMALL, "README.md": b"<h1>Gated</h1>"})
        yield hub


@pytest.fixture
def serve(hub, start_daemon):
    def serve(*flags, token=TOKEN, **env):
        return start_daemon("--deadline", "30s", *flags, env=hub.environment | {"HF_TOKEN": token} | env)

    return serve


def read_pages(client, url, seed):
    offsets = [page * PAGE for page in random.Random(seed).sample(range(len(LARGE) // PAGE), 30)]
    assert client.read_many([(url, at, PAGE) for at in offsets]) == [LARGE[at : at + PAGE] for at in offsets]


def shards(hub, repository, count, revision="main"):
    commit = hub.commit(f"datasets/org/{repository}", {f"{n}.npy": Virtual(str(n), 1 << 20) for n in range(count)})
    return [f"hf://datasets/org/{repository}@{revision or commit}/{n}.npy" for n in range(count)]


@pytest.mark.parametrize(
    ("url", "path"),
    {
        "buckets/ns/name/data/a.npy": "buckets/ns/name/resolve/data/a.npy",
        "kernels/ns/name/a.so": "kernels/ns/name/resolve/main/a.so",
        "datasets/o/r@refs/pr/3/a.npy": "datasets/o/r/resolve/refs%2Fpr%2F3/a.npy",
        "datasets/o/r@refs/convert/parquet/a": "datasets/o/r/resolve/refs%2Fconvert%2Fparquet/a",
        "datasets/o/r@feature%2Fx/a b#.npy": "datasets/o/r/resolve/feature%2Fx/a%20b%23.npy",
        "models/o/r/resolve/a.bin": "o/r/resolve/main/resolve/a.bin",
    }.items(),
)
def test_spellings(url, path):
    assert hub_urls.resolve_path(f"hf://{url}") == path == str(hub_urls.file_of(path))


def test_many_ranges_share_one_signed_url_until_it_expires(hub, serve):
    client, url = serve(token=None).client(), hub.site.url(PUBLIC)
    read_pages(client, url, seed=1)
    assert len(hub.resolves) <= 3
    hub.site.clear_log()
    hub.cdn.fault = faults.first(5, faults.status(500))
    read_pages(client, url, seed=2)
    assert not hub.resolves
    hub.generation += 1
    read_pages(client, url, seed=3)
    assert 0 < len(hub.resolves) <= 3


def test_hf_is_short_for_the_resolve_url(hub, serve):
    daemon, short = serve(), "hf://datasets/org/open/data/a b.npy"
    assert daemon.client().read(hub.site.url(PUBLIC), 0, 100) == LARGE[:100]
    hub.cdn.clear_log()
    assert daemon.client().read(short, 0, 100) == LARGE[:100]
    assert daemon.client().read("hf://datasets/org/open@main/data/a b.npy", 0, 100) == LARGE[:100]
    assert not hub.cdn.requests, "all three are one cached object"
    assert daemon.get(short, FIRST_BYTES).body == LARGE[:100]
    with pytest.raises(rangefetch.Invalid, match="ORG/REPO"):
        daemon.client().size("hf://org")


def test_the_version_is_the_hub_s_and_not_the_cdn_s(hub, serve):
    client, (url,) = serve("--deadline", "3s").client(), shards(hub, "open", 1)
    assert client.read(url, 0, 9) == Virtual("0", 1 << 20)[:9]
    hub.generation, hub.cdn.fault = 1, faults.with_headers({"ETag": '"another backend"'})
    assert client.read(url, 20 * PAGE, 9) == Virtual("0", 1 << 20)[20 * PAGE :][:9]
    hub.commit("datasets/org/open", {"0.npy": Virtual("0", 1 << 20, 1)})
    hub.generation = 2
    with pytest.raises(rangefetch.ObjectChanged):
        client.read(url, 40 * PAGE, 9)


def test_a_version_that_was_released_with_the_cdn_s_etag_is_still_the_same():
    old = Version.from_json({"size": 9, "validators": {"": ["cdn", ""]}, "sample": "", "private": False})
    name, new = old.fingerprint, Version(9, {"": Validator("cdn", "", "hub")}, commit="c")
    assert old.admits(new)
    old.learn("", new.validator)
    assert old.admits(Version(9, {"": Validator("other", "", "hub")})) and name in old.fingerprints
    assert Version.from_json(new.to_json()) == new and new.to_json()["validators"] == {"": ["cdn", ""]}


@pytest.mark.parametrize("repository", ["open", "gated"])
def test_one_request_confirms_a_whole_branch_and_none_a_commit(hub, serve, repository):
    daemon = serve("--revalidate", "2s")
    fixed, moving = shards(hub, repository, 20, revision=None), shards(hub, repository, 20)
    read = lambda urls: [daemon.client().read(url, 0, 9) for url in urls]  # noqa: E731
    before = read(fixed + moving)
    repeated = len(hub.resolves) - 40 - (repository == "gated")
    assert 0 <= repeated <= daemon.metric("rangefetch_origin_hedges_total")  # A busy machine makes a reply late.
    daemon.restart()
    hub.site.clear_log()
    wait_until(lambda: read(fixed + moving) == before and hub.resolves, "a revalidation")
    assert len(hub.resolves) <= 3 and all("/main/" in request.target for request in hub.resolves)
    hub.commit(f"datasets/org/{repository}", {"19.npy": b"new and short"})
    wait_until(lambda: read(moving)[19] == b"new and s", "the new version")
    assert read(fixed) + read(moving)[:19] == before[:39]


def test_the_rate_limit_header_is_a_wait_only_when_the_quota_is_spent(hub, serve):
    client, (known, *new) = serve(token=None).client(), shards(hub, "open", 3)
    client.read(known, 0, 9)
    hub.site.fault = faults.first(1, faults.status(500, headers={"RateLimit": '"resolvers";r=2990;t=3000'}))
    client.read(new[0], 0, 9)
    hub.site.clear_log()
    hub.site.fault = faults.first(1, faults.status(429, headers={"RateLimit": '"resolvers";r=0;t=4'}))
    with ThreadPoolExecutor(1) as pool:
        waiting = pool.submit(client.read, new[1], 0, 9)
        wait_until(lambda: hub.site.requests, "the refusal")
        for page in range(10, 60, 10):  # Its signed URL needs no quota.
            client.read(known, page * PAGE, 9)
        assert not waiting.done()
        assert waiting.result() == Virtual("2", 1 << 20)[:9]
    assert hub.site.requests[1].time - hub.site.requests[0].time >= 4


def test_the_token_takes_over_when_the_anonymous_quota_is_spent(hub, serve):
    spent = faults.status(429, headers={"RateLimit": '"resolvers";r=0;t=300'})
    hub.site.fault = faults.when(lambda request: "authorization" not in request.headers, spent)
    daemon, urls = serve(), shards(hub, "open", 5) + shards(hub, "gated", 1)
    for url in urls:
        daemon.client().read(url, 0, 9)
    assert [request.status for request in hub.resolves] == [429] + [302] * 6
    hub.site.fault = None
    assert [daemon.get(url, FIRST_BYTES).status for url in urls] == [206] * 5 + [403]


def test_the_token_s_file_is_read_again(hub, serve, tmp_path):
    client = serve(token=None, HF_TOKEN_PATH=tmp_path / "token").client()
    with pytest.raises(rangefetch.Denied, match=r"401.*HF_TOKEN"):
        client.size("hf://datasets/org/gated/a.npy")
    for hub.token, name in ("hf_first", "a.npy"), ("hf_second", "index.json"):
        (tmp_path / "token").write_text(f"{hub.token}\n")
        assert client.size(f"hf://datasets/org/gated/{name}")


def test_the_token_reaches_only_the_hub(hub, serve, origin):
    daemon = serve()
    client = daemon.client()
    read_pages(client, "hf://datasets/org/gated/a.npy", seed=1)
    assert client.open("hf://datasets/org/gated/index.json").read() == SMALL
    assert client.read(origin.add(GATED, b"elsewhere"), 0, 9) == b"elsewhere"
    assert not [request for request in hub.cdn.requests + origin.requests if TOKEN in repr(request)]

    written = (daemon.metrics() + str(daemon.status())).encode()
    daemon.stop()
    written += daemon.log.encode()
    written += b"".join(
        path.read_bytes() for path in daemon.cache_dir.rglob("*") if path.is_file() and path.suffix != ".seg"
    )
    assert TOKEN.encode() not in written
    assert SIGNATURE.encode() not in written


def test_the_token_is_not_lent_to_anonymous_tcp_readers(hub, serve):
    daemon, commit = serve(), hub.heads["datasets/org/gated"]
    spellings = [
        "hf://datasets/org/gated/a.npy",
        hub.site.url(GATED),
        f"/-/hub/{GATED}",
        f"/-/hub/{GATED.replace('main', commit)}",
    ]

    def refused():
        return {daemon.get(url, FIRST_BYTES | {"Authorization": "Bearer hf_other"}).status for url in spellings} == {
            403
        }

    assert refused()
    assert daemon.get(hub.site.url(PUBLIC), FIRST_BYTES).body == LARGE[:100]
    assert daemon.get("/-/hub/datasets/org/gated/resolve/main/README.md").status == 200
    assert not [request for request in hub.site.requests if "authorization" in request.headers]

    assert daemon.client().read(spellings[0], 0, 100) == LARGE[:100]
    for _ in "with the owner's copy cached", "after a restart":
        assert daemon.get(spellings[3], FIRST_BYTES | {"Authorization": f"Bearer {TOKEN}"}).body == LARGE[:100]
        assert refused()
        assert daemon.get(spellings[0], {"Range": "bytes=999999-1000000"}).status == 403
        daemon.restart()


def test_what_the_token_has_learnt_of_a_private_repository_stays_private(hub, serve):
    hub.commit("org/private", {"weights": SMALL})
    daemon, route = serve(), "/-/hub/api/models/org/private/tree/main"
    assert daemon.get(route, {"Authorization": f"Bearer {TOKEN}"}).json()[0]["path"] == "weights"
    refusal = daemon.get(route)
    assert (refusal.status, refusal.headers["X-Error-Code"]) == (403, "RepoNotFound")
    hub.site.clear_log()
    for other in (
        "api/whoami-v2",
        "api/models/org/private/xet-read-token/main",
        "api/models/org/private/tree/../../../../whoami-v2",
    ):
        assert daemon.get(f"/-/hub/{other}", {"Authorization": f"Bearer {TOKEN}"}).status == 501
    for other in ("models/org/private/commit/main", "buckets/org/new?/paths-info"):
        assert daemon.get(f"/-/hub/api/{other}", method="POST").status == 501
    assert not hub.site.requests


@pytest.mark.parametrize(
    ("flags", "route"),
    [
        (("--allow", "hf://datasets/org/gated"), "/hf/datasets/org/gated/a.npy"),
        (("--allow", "hf://datasets/org/gated"), "/-/hub/datasets/org/gated/resolve/{commit}/a.npy"),
        (("--source", "corpus=hf://datasets/org/gated"), "/corpus/a.npy"),
        (("--source", "corpus=hf://datasets/org/gated"), "/s3/corpus/a.npy"),
    ],
)
def test_a_repository_that_the_owner_names_is_served_over_tcp(hub, serve, flags, route):
    daemon = serve(*flags)
    assert (
        daemon.get(route.format(commit=hub.heads["datasets/org/gated"]), {"Range": "bytes=50-99"}).body == LARGE[50:100]
    )
    assert daemon.get("/-/hub/api/datasets/org/gated").status == 200
    for other in (hub.site.url(PUBLIC), f"/-/hub/{PUBLIC.replace(' ', '%20')}", "/-/hub/api/datasets/org/open"):
        assert daemon.get(other, FIRST_BYTES).status == 403
    assert daemon.get("/-/hub/datasets/org/gated/resolve/main/../../../open/resolve/main/x").status == 403


def test_a_prefetch_of_the_branch_serves_readers_of_its_commit(hub, serve):
    daemon, commit = serve(), hub.commit("datasets/org/set", {"a.bin": (content := Virtual("a", 1 << 20))})
    assert daemon.cli("prefetch", "hf://datasets/org/set").returncode == 0
    hub.site.clear_log()
    hub.cdn.clear_log()
    head = daemon.get("/-/hub/datasets/org/set/resolve/main/a.bin", method="HEAD").headers
    assert (head["X-Repo-Commit"], head["X-Linked-ETag"]) == (commit, f'"{oid(content)}"')
    assert daemon.get(head["Location"].removeprefix(daemon.base)).body == content[:]
    assert commit in head["Location"] and not hub.site.requests and not hub.cdn.requests
    newer = hub.commit("datasets/org/set", {"a.bin": SMALL})
    assert daemon.get(f"/-/hub/datasets/org/set/resolve/{newer}/a.bin").body == SMALL


def test_calls_are_shared_and_their_pages_lead_back_to_the_daemon(hub, serve):
    hub.page_size, daemon = 2, serve()
    replies = [daemon.get("/-/hub/api/datasets/org/gated/tree/main?recursive=true") for _ in range(5)]
    assert len(hub.site.unhedged) == 1
    following = replies[-1].headers["Link"].removeprefix(f"<{daemon.base}").partition(">")[0]
    assert [entry["path"] for entry in replies[0].json() + daemon.get(following).json()] == [
        "README.md",
        "a.npy",
        "index.json",
    ]
    for path, code in {"main/none": "EntryNotFound", "none/a.npy": "RevisionNotFound"}.items():
        assert daemon.get(f"/-/hub/datasets/org/open/resolve/{path}", method="HEAD").headers["X-Error-Code"] == code


def test_a_large_repository_costs_one_call_for_each_page_even_through_faults(hub, serve):
    hub.commit("datasets/org/many", {f"data/{number:05}": b"x" for number in range(10_000)})
    hub.site.fault = faults.after(7, faults.first(3, faults.status(502)))
    urls = [entry.url for entry in serve().client().listing("hf://datasets/org/many/data/", recursive=True)]
    assert urls == [f"hf://datasets/org/many/data/{number:05}" for number in range(10_000)]
    assert len(hub.site.unhedged) == 13


def test_ranks_that_list_at_once_share_each_call(hub, serve):
    hub.commit("datasets/org/many", {f"{number:03}": b"x" for number in range(200)})
    hub.page_size, hub.site.latency, client = 10, 0.01, serve().client()
    with ThreadPoolExecutor(8) as pool:
        counts = list(pool.map(lambda _: len(list(client.listing("hf://datasets/org/many/"))), range(8)))
    assert counts == [200] * 8 and len(hub.site.unhedged) == 20


def test_a_pinned_file_serves_later_commits_that_left_it_alone(hub, serve):
    daemon = serve()
    hub.commit("datasets/org/set", {"a.bin": (content := Virtual("a", 1 << 20))})
    assert daemon.cli("prefetch", "hf://datasets/org/set", "--pin", "set").returncode == 0
    route = f"/-/hub/datasets/org/set/resolve/{hub.commit('datasets/org/set', {'README.md': b'New'})}/a.bin"
    hub.cdn.clear_log()
    first = daemon.get(route)
    assert first.body == daemon.get(route, {"If-Match": first.headers["ETag"]}).body == content[:]
    assert hub.cdn.bytes_sent <= 3 * PAGE


def test_a_spent_quota_never_lends_the_token_to_an_anonymous_reader(hub, serve):
    daemon, url = serve("--deadline", "1s"), "hf://datasets/org/open/data/a b.npy"
    assert daemon.get(url, FIRST_BYTES).status == 206
    hub.generation, hub.site.fault = 1, faults.status(429)
    assert daemon.get(url, {"Range": "bytes=999999-1000000"}).status == 502
    assert not [request for request in hub.site.requests if "authorization" in request.headers]


def test_a_repository_that_is_closed_or_misspelt_says_so(hub, serve):
    assert "HF_TOKEN" in serve(token=None).cli("prefetch", "hf://datasets/org/misspelt").stderr


def test_a_small_file_is_compared_with_its_git_id(hub, serve):
    hub.cdn.objects[oid(SMALL)] = flipped(SMALL, 3)
    with pytest.raises(rangefetch.Unavailable, match="git-sha1"):
        serve().client().read("hf://datasets/org/gated/index.json", 0, len(SMALL))


def test_a_login_that_has_expired_is_renewed_by_the_hub_s_client(hub, serve, tmp_path):
    (tmp_path / "token").write_text("hf_old")
    (tmp_path / "stored_tokens").write_text(
        f"[a]\nhf_token = hf_old\nrefresh_token = {REFRESH_TOKEN}\nexpires_at = 1\n"
    )
    daemon = serve(token=None, HF_HOME=tmp_path)
    assert daemon.client().read("hf://datasets/org/gated/a.npy", 0, 9) == LARGE[:9]
    assert (tmp_path / "token").read_text() == TOKEN and REFRESH_TOKEN not in daemon.log


@pytest.mark.parametrize("hidden", [(), ("huggingface_hub",)], ids=["with the hub's client", "without"])
def test_a_token_stays_while_its_file_is_being_replaced(hub, start_daemon, without, tmp_path, hidden):
    (tmp_path / "token").write_text(f"\ufeff{TOKEN}\r\n")
    client = start_daemon(env=hub.environment | {"HF_HOME": tmp_path}, **without(*hidden)).client()
    assert client.read("hf://datasets/org/gated/a.npy", 0, 9) == LARGE[:9]
    (tmp_path / "token").unlink()
    assert client.read("hf://datasets/org/gated/index.json", 0, len(SMALL)) == SMALL


def test_hidden_hashes_are_asked_for_with_the_token_and_never_taken_for_versions(hub, serve):
    route, daemon = "/-/hub/api/datasets/org/gated/tree/main", serve("--source", "g=hf://datasets/org/gated/")
    assert oid(LARGE) in daemon.get(route, over="socket").body.decode()
    assert daemon.client().version("g://a.npy") in daemon.get("/s3/g?list-type=2").body.decode()
    stranger = serve().get(route).body.decode()
    assert oid(LARGE) not in stranger and "*" * 64 in stranger


_DOWNLOAD = """
import json, pathlib, sys, huggingface_hub as hub
folder = pathlib.Path(hub.snapshot_download(sys.argv[1], repo_type="dataset"))
one = pathlib.Path(hub.hf_hub_download(sys.argv[1], "a b.bin", repo_type="dataset", force_download=True))
listed = hub.HfFileSystem().cat_file(f"datasets/{sys.argv[1]}/sub/b.bin", 5, 9).decode()
files = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.bin")}
print(json.dumps([folder.name, one.read_text(), listed, files]))
"""


@pytest.mark.parametrize(("repository", "commit_hash"), [("org/gated-2", "sha1"), ("org/long", "sha256")])
def test_the_hub_s_current_client_reads_through_the_daemon(hub, serve, tmp_path, repository, commit_hash):
    hub.commit_hash, files = commit_hash, {"a b.bin": "small", "sub/b.bin": "0123456789" * 20_000}
    commit = hub.commit(f"datasets/{repository}", {name: text.encode() for name, text in files.items()})
    env = {"HF_HOME": str(tmp_path), "HF_HUB_DISABLE_UPDATE_CHECK": "1", "https_proxy": "http://127.0.0.1:1"}
    daemon = serve()
    done = daemon.cli("run", "--redirect", "hf", "--", sys.executable, "-c", _DOWNLOAD, repository, env=env)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == [commit, "small", "5678", files]
    assert hub.cdn.bytes_sent == 2 * len(files["sub/b.bin"])  # Once for the branch, and once for its commit.
    assert daemon.cli("lock", f"hf://datasets/{repository}/sub/b.bin", "-o", tmp_path / "lock").returncode == 0
    assert commit in (tmp_path / "lock").read_text()
