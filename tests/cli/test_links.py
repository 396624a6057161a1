"""Download links that differ only in their query, and lists that are not what a command needs."""

import json

import pytest

from rangefetch import urls
from tests.cli.test_get import contents
from tests.support import faults
from tests.support.mount import require_fuse

FILES = {str(number): bytes([number + 1]) * (20_000 + number) for number in range(4)}


@pytest.fixture
def links(origin):
    """`origin.dispositions` has each id's header."""

    def by_id(request, _):
        reply = origin.reply(request, request.query["id"])
        reply.headers["Content-Disposition"] = origin.dispositions.get(request.query["id"])
        return reply

    origin.objects |= FILES
    origin.fault, origin.dispositions = by_id, {key: f'attachment; filename="part-{key}.bin"' for key in FILES}
    return [f"{origin.base}/api/datafile/?id={key}" for key in FILES]


def listed(folder, lines, name="list.txt"):
    (folder / name).write_text("\n".join(lines))
    return folder / name


def test_get_and_mount_use_the_server_s_names(daemon, mount, links, tmp_path):
    expected = {f"part-{key}.bin": content for key, content in FILES.items()}
    assert daemon.cli("get", listed(tmp_path, links), "-o", tmp_path / "out").returncode == 0
    assert contents(tmp_path / "out") == expected == contents(mount(daemon, tmp_path / "list.txt").folder)


def test_no_name_leaves_the_folder_or_takes_another_file_s_place(daemon, origin, links, tmp_path):
    origin.dispositions = dict.fromkeys("01", "inline; filename=same.tar.gz")
    origin.dispositions["2"] = "attachment; filename*=UTF-8''..%2F..%2F.r%C3%A9sum%C3%A9"
    assert daemon.cli("get", listed(tmp_path, links), "-o", tmp_path / "a/out").returncode == 0
    names = {content: name for name, content in contents(tmp_path / "a/out").items()}
    assert [names[FILES[key]].partition("-")[0] for key in "0123"] == ["same", "same", "résumé", "file"]
    assert names[FILES["0"]].endswith(".tar.gz")
    aria2 = listed(tmp_path, [links[0], " out=../up.bin", links[1], " out=/etc/b.bin"])
    done = daemon.cli("get", aria2, "-o", tmp_path / "b/out")
    assert done.returncode == 1 and "'../up.bin' is not a safe name" in done.stderr
    assert contents(tmp_path / "b") == {"out/etc/b.bin": FILES["1"]}


def test_one_link_s_copy_is_not_replaced_by_another_s(daemon, origin, links, tmp_path):
    origin.dispositions = dict.fromkeys(FILES, "attachment; filename=data.bin")
    assert [daemon.cli("get", link, "-o", tmp_path).returncode for link in links[:2]] == [0, 1]
    assert contents(tmp_path) == {"data.bin": FILES["0"]}


def test_a_server_that_names_nothing_is_asked_about_few_files(daemon, mount, origin):
    origin.objects |= {f"c/{number}": b"data" for number in range(100)}
    assert len(list(mount(daemon, origin.base + "/c/{0..99}").folder.iterdir())) == 100
    assert len({request.key for request in origin.requests}) < 20


def test_links_are_locked_apart_and_with_their_names(daemon, start_daemon, origin, links, tmp_path):
    table = listed(tmp_path, ["url,filename", *(f"{link},x/{link[-1]}.bin" for link in links[:3])], "list.csv")
    lock = tmp_path / "data.lock"
    assert daemon.cli("lock", table, "-o", lock).returncode == 0
    assert json.loads(lock.read_text().splitlines()[0])["rangefetch_lock"] == 2
    origin.objects["1"] = b"other"
    held = start_daemon("--locked", lock, "--deadline", "1s")
    done = held.cli("get", lock, "-o", tmp_path / "out")
    assert contents(tmp_path / "out") == {f"x/{key}.bin": FILES[key] for key in "02"}
    assert "failed: x/1.bin: " in done.stderr and "the lock has" in done.stderr
    assert held.get(f"{links[1]}&token=a").status == 502 and held.get(links[3]).body == FILES["3"]


@pytest.mark.parametrize(
    ("query", "is_public"),
    {
        **dict.fromkeys(["id=7", "persistentId=doi:10.5/A&format=original", "download=true", "dl=1", "v=2"], True),
        **dict.fromkeys(["token=a", "id=7&rlkey=ab", "sig=1", "X-Amz-Signature=1", "t=9f8e7d6c", "9f8e7d6c"], False),
        **dict.fromkeys(["sessionid=1", "AWSAccessKeyId=A", "private_link=a", "file=a%3Ftoken%3Db", "pin=123"], False),
        **dict.fromkeys(["id=1;token=a", "url=https://a:b@host/", "%74oken=a", "sid=a1", ""], False),
    }.items(),
)
def test_only_a_query_that_plainly_is_no_secret_can_be_locked(query, is_public):
    assert urls.can_be_locked(f"https://host/file?{query}") == is_public
    assert not urls.can_be_locked(f"https://reader:a@host/file?{query}")


@pytest.mark.parametrize("command", [["prefetch"], ["lock", "-o", "out.lock"], ["mount", "empty"], ["run", "--data"]])
def test_a_list_that_cannot_be_used_is_not_called_a_local_file(module_daemon, tmp_path, command):
    if command[0] == "mount":
        require_fuse()
    (tmp_path / "empty").mkdir()
    for name, data, cause in (
        ("SHA256SUMS", b"", "it is empty"),
        ("a.jsonl", b"", "it is empty"),
        ("a.csv", bytes(5000), "is damaged"),
        ("a.txt.gz", b"\x1f\x8b\x08\x00 not deflate", "is damaged"),
        ("a.txt", b"train/0.npy\ntrain/1.npy\n", "--mix-base URL"),
    ):
        (tmp_path / name).write_bytes(data)
        arguments = [*command, name, "--", "true"] if command[0] == "run" else [command[0], name, *command[1:]]
        done = module_daemon.cli(*arguments, cwd=tmp_path)
        assert done.returncode and cause in done.stderr and "local file" not in done.stderr, done.stderr


def test_a_remote_list_whose_files_lie_elsewhere_hints_at_the_base(daemon, origin, tmp_path):
    origin.objects |= {"lists/a.txt": b"0.npy\n1.npy\n", "data/0.npy": b"\1" * 99, "data/1.npy": b"\2" * 99}
    arguments = "get", origin.url("lists/a.txt"), "-o", tmp_path
    assert "--mix-base URL" in daemon.cli(*arguments).stderr
    assert daemon.cli(*arguments, "--mix-base", origin.url("data")).returncode == 0
    origin.fault = faults.on_path("lists/1.npy", faults.status(200, b"\2" * 99))
    assert "--mix-base" not in daemon.cli(*arguments).stderr
