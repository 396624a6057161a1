"""Each host gets its own login from `.netrc`, and only for readers who may use the daemon's credentials."""

import base64

import pytest

import rangefetch
from rangefetch.origin.http.web import Netrc
from tests.faults.shards import MIB, Shard
from tests.support import faults
from tests.support.messages import Reply
from tests.support.waiting import wait_until

PASSWORD = "marker:%41@é"
LOGIN = "Basic " + base64.b64encode(f"reader:{PASSWORD}".encode()).decode()


def needs_the_login(request, _):
    if request.headers.get("authorization") != LOGIN:
        return Reply(401, body=f"Wrong: {request.headers.get('authorization')}".encode())


@pytest.fixture
def serve(start_daemon, tmp_path):
    def serve(text, *flags):
        (tmp_path / ".netrc").write_text(text)
        return start_daemon("--deadline", "20s", *flags, env={"NETRC": None, "HOME": tmp_path})

    return serve


def test_a_login_host_gets_its_login_and_the_data_host_only_its_cookie(serve, start_origin):
    data, door = start_origin(), start_origin()
    shard, door_url = Shard(data, 8 * MIB), door.base.replace("127.0.0.1", "localhost")

    def files(request, _):
        if request.key == "back":
            return Reply(302, {"Location": shard.url, "Set-Cookie": "ticket=1; Path=/"})
        return None if request.headers.get("cookie") == "ticket=1" else Reply(302, {"Location": f"{door_url}/in"})

    data.fault, door.fault = files, lambda *both: needs_the_login(*both) or Reply(302, {"Location": data.url("back")})
    daemon = serve(f"machine LocalHost login reader password {PASSWORD}\ndefault login anybody password else\n")
    for offset in 0, 4 * MIB, 7 * MIB:
        shard.read(daemon.client(), offset)
    assert len(door.unhedged) == 1 and not any("authorization" in request.headers for request in data.requests)
    refused = shard.request(daemon)  # Neither the cached pages nor the cookie are for a reader with no privilege.
    assert refused.status == 403 and "uses its .netrc only for a prefix in --allow" in refused.body.decode()
    shard.read(daemon.client(), 2 * MIB)


def test_a_host_gets_its_login_at_once_and_a_mended_file_needs_no_restart(serve, origin, tmp_path):
    origin.fault, shard = needs_the_login, Shard(origin)
    daemon = serve("machine 127.0.0.1 login reader password old-marker", "--allow", origin.base)
    said = shard.fails(daemon.client(), rangefetch.Denied)
    assert "sent the login for 127.0.0.1" in said and origin.requests[0].headers["authorization"][6:] not in said
    (tmp_path / ".netrc").write_text(f"machine 127.0.0.1 login reader password {PASSWORD}")
    wait_until(lambda: shard.request(daemon).status == 206, "the new login")
    shard.read(daemon.client(), 0)


def test_a_login_in_the_url_comes_first_and_none_follows_a_redirect(serve, start_origin):
    first, other = start_origin(), start_origin({"a": b"data"})
    first.fault = faults.redirect(other.url("a").replace("127.0.0.1", "localhost"))
    client = serve("machine 127.0.0.1 login reader password else").client()
    assert client.read(first.url("a").replace("//", "//reader:marker%3A%2541%40%C3%A9@"), 0, 4) == b"data"
    assert first.requests[0].headers["authorization"] == LOGIN
    assert client.read(first.url("b"), 0, 4) == b"data"
    assert not any("authorization" in request.headers for request in other.requests)


def test_a_damaged_file_is_named_in_a_refusal_with_none_of_its_words(serve, origin):
    client, public, closed = serve("machine a\nlogin b password my marker\n").client(), Shard(origin), Shard(origin)
    public.read(client)
    origin.fault = needs_the_login
    said = closed.fails(client, rangefetch.Denied)
    assert "cannot read the logins in" in said and "line " in said and "marker" not in said


@pytest.mark.parametrize(
    "text",
    [
        "machine a login reader password x\r\n",
        "# mine\n\nmachine a\n\tlogin reader\n\tpassword x",
        'machine A password "x" login reader account b\nmacdef init\nls\n\n',
    ],
)
def test_files_as_people_save_them(tmp_path, text):
    (tmp_path / "netrc").write_text(text)
    assert Netrc.read(str(tmp_path / "netrc")) == Netrc({"a": "Basic cmVhZGVyOng="})
