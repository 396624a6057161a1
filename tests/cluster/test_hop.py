"""What holds between a node and its parent: access, integrity and versions."""

import pytest

import rangefetch
from rangefetch.ranges import PAGE, SEGMENT
from tests.cluster.test_parents import MIB, add_corpus, direct, read_all
from tests.support.ports import bind

TOKEN = {"RANGEFETCH_TOKEN": "the-right-token"}


def test_the_parents_token_and_allow_list_apply(origin, start_daemon, start_router):
    allowed, other = origin.add("open/a", b"allowed"), origin.add("closed/a", b"private")
    router = start_router(start_daemon("--allow", origin.url("open/"), env=TOKEN))
    for env in ({}, {"RANGEFETCH_TOKEN": "a-wrong-token"}):
        stranger = start_daemon("--parent", router.base, env=env)
        with pytest.raises(rangefetch.Denied, match="token") as refusal:
            stranger.client().read(allowed, 0, 7)
        assert "-token" not in str(refusal.value).replace("--token", "") + router.log
    assert origin.requests == []

    client = start_daemon("--parent", router.base, env=TOKEN).client()
    assert client.read(allowed, 0, 7) == b"allowed"
    with pytest.raises(rangefetch.Denied, match="--allow"):
        client.read(other, 0, 7)
    assert {request.key for request in origin.requests} == {"open/a"}
    assert not any("authorization" in request.headers for request in origin.requests)


def test_only_the_parent_needs_s3_credentials(s3_origin, start_daemon):
    s3_origin.add("bucket/a b+c", b"from the bucket")
    parent = start_daemon("--allow", "s3://bucket", env=s3_origin.aws_environment | TOKEN)
    keyless = {"AWS_ACCESS_KEY_ID": None, "AWS_SECRET_ACCESS_KEY": None}
    node = start_daemon("--parent", parent.base, env=s3_origin.aws_environment | keyless | TOKEN)
    assert node.client().read("s3://bucket/a b+c", 5, 3) == b"the"
    assert direct(s3_origin, node) == 0


def test_tls_covers_both_hops_and_an_unknown_certificate_is_refused(origin, start_daemon, start_router, tmp_path):
    import trustme

    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert("127.0.0.1", "parent").private_key_and_cert_chain_pem.write_to_path(pem)
    parent = start_daemon("--tls-listen", "127.0.0.1:0", "--tls-cert", pem, "--tls-key", pem, env=TOKEN)
    (secure,) = (address for address in parent.status()["listen"] if address.startswith("https://"))
    router = start_router(
        int(secure.rpartition(":")[2]),
        bind_options=f"ssl crt {pem}",
        server_options=f"ssl verify required ca-file {ca} verifyhost parent",
    )
    corpus, address = add_corpus(origin, 3 * MIB), f"https://127.0.0.1:{router.port}"

    with pytest.raises(rangefetch.Denied, match="certificate"):
        read_all(start_daemon("--parent", address, env=TOKEN), corpus)
    assert origin.requests == []
    node = start_daemon("--parent", address, "--ca-file", ca, env=TOKEN)
    read_all(node, corpus)
    assert direct(origin, node) == 0


@pytest.mark.parametrize("always", [False, True])
def test_a_bit_flipped_on_the_hop_is_caught(origin, start_daemon, start_relay, always):
    relay, flips = start_relay(start_daemon()), []

    def flip(piece, before):
        at = 5000 - before
        if not 0 <= at < len(piece) or (flips and not always):
            return piece
        flips.append(at)
        return piece[:at] + bytes([piece[at] ^ 1]) + piece[at + 1 :]

    relay.spoil = flip
    node = start_daemon("--parent", relay.base)
    read_all(node, add_corpus(origin, MIB))
    assert node.metric("rangefetch_origin_failures_total", reason="checksum") > 0
    assert bool(direct(origin, node)) == always


def test_a_reader_keeps_its_version_across_the_hop(origin, start_daemon):
    parent = start_daemon()
    node, url = start_daemon("--parent", parent.base), origin.url("a")
    old, reader = origin.add_virtual("a", 4 * SEGMENT), node.client()
    assert reader.read(url, 0, PAGE) == old[:PAGE]
    assert node.get(url, method="HEAD").headers["ETag"] == parent.get(url, method="HEAD").headers["ETag"]

    new = origin.add_virtual("a", 4 * SEGMENT, version=1)
    with pytest.raises(rangefetch.ObjectChanged):
        reader.read(url, SEGMENT, PAGE)
    fresh = node.client()
    assert fresh.read(url, SEGMENT, PAGE) == new[SEGMENT : SEGMENT + PAGE]
    assert fresh.read(url, 0, PAGE) == new[:PAGE]


def test_a_nodes_first_read_gets_the_new_version_where_the_parent_has_part_of_the_old(origin, start_daemon):
    parent = start_daemon()
    node, url = start_daemon("--parent", parent.base), origin.url("a.bin")
    origin.add_virtual("a.bin", 2 << 20)
    parent.client().read(url, 0, 10)
    new = origin.add_virtual("a.bin", 2 << 20, version=1)
    assert node.client().read(url, 1 << 20, 100) == new[1 << 20 : (1 << 20) + 100]
    assert node.get(url).body == new[:]


def test_parents_that_disagree_never_mix_versions(origin, start_daemon, start_router):
    stale, url, size = start_daemon(), origin.url("a"), 24 * SEGMENT
    places = range(0, size, SEGMENT)
    old = origin.add_virtual("a", size)
    assert stale.client().read_many([(url, at, PAGE) for at in places]) == [old[at : at + PAGE] for at in places]
    new = origin.add_virtual("a", size, version=1)
    node = start_daemon("--parent", start_router(stale, start_daemon()).base)

    def seen_by_one_reader():
        reader, versions = node.client(), []
        try:
            for at in places:
                versions.append([old[at : at + PAGE], new[at : at + PAGE]].index(reader.read(url, at, PAGE)))
        except rangefetch.ObjectChanged:
            pass
        return versions

    first, second = seen_by_one_reader(), seen_by_one_reader()
    assert len(set(first)) == 1
    assert second == [1] * 24


def test_the_version_holds_when_a_node_falls_back_to_the_origin(origin, start_daemon):
    parent = start_daemon()
    reader, url = start_daemon("--parent", parent.base).client(), origin.url("a")
    content = origin.add_virtual("a", 4 * SEGMENT)
    assert reader.read(url, 0, PAGE) == content[:PAGE]
    parent.kill()
    assert reader.read(url, SEGMENT, PAGE) == content[SEGMENT : SEGMENT + PAGE]
    origin.add_virtual("a", 4 * SEGMENT, version=1)
    with pytest.raises(rangefetch.ObjectChanged):
        reader.read(url, 2 * SEGMENT, PAGE)


def test_a_daemon_does_not_start_as_its_own_parent(start_daemon):
    with bind() as reserved, pytest.raises(AssertionError, match=r"exited with 2:\n.* a loop"):
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        start_daemon("--listen", address, "--parent", f"http://{address}")


@pytest.mark.parametrize("way_back", ["a router", "another daemon"])
def test_a_request_that_comes_back_is_refused_and_goes_to_the_origin(origin, start_daemon, start_router, way_back):
    with bind() as reserved:
        port = reserved.getsockname()[1]
        if way_back == "a router":
            other = start_router(port, server_options="no-check")
        else:
            other = start_daemon("--parent", f"http://127.0.0.1:{port}")
        node = start_daemon("--listen", f"127.0.0.1:{port}", "--parent", other.base)
    read_all(node, add_corpus(origin, MIB))
    assert origin.bytes_sent < 3 * MIB
    refused = node if way_back == "a router" else other
    assert refused.metric("rangefetch_origin_failures_total", reason="loop") > 0
