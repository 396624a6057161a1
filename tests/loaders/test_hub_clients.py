"""Programs that use the Hugging Face hub, unmodified under `rangefetch run --redirect hf`."""

import json
import sys

import pytest

from tests.support import faults
from tests.support.hub import TOKEN, Hub

_LOAD = """
import json, sys, datasets
datasets.config.USE_PARQUET_EXPORT = False  # That call goes to another host.
print(json.dumps(list(datasets.load_dataset(sys.argv[1], split="train", streaming=sys.argv[2] == "True"))))
"""
_DOWNLOAD = """
import json, pathlib, sys, huggingface_hub as hub
one = pathlib.Path(hub.hf_hub_download(sys.argv[1], "a b.bin"))
folder = pathlib.Path(hub.snapshot_download(sys.argv[1]))
files = {str(path.relative_to(folder)): path.read_text() for path in folder.rglob("*.*")}
try:
    hub.hf_hub_download(sys.argv[1], "absent")
except hub.errors.EntryNotFoundError:
    info = hub.HfFileSystem().info(f"{sys.argv[1]}/sub/config.json", expand_info=True, refresh=True)
    print(json.dumps([one.read_text(), files, info["size"]]))
"""


@pytest.fixture
def hub():
    with Hub() as hub:
        hub.page_size, hub.cdn.fault = 2, faults.Mix(0.2)
        yield hub


@pytest.fixture
def run(start_daemon, hub, tmp_path_factory):
    daemon = start_daemon(env=hub.environment | {"HF_TOKEN": TOKEN})

    def run(script, *arguments, token=TOKEN):
        """Each time with an empty cache of the client's own."""
        env = {"HF_HOME": str(tmp_path_factory.mktemp("hf")), "HF_TOKEN": token, "HF_HUB_OFFLINE": "0"}
        env |= {
            "HF_UPDATE_DOWNLOAD_COUNTS": "0",
            "HF_HUB_DISABLE_UPDATE_CHECK": "1",
            "https_proxy": "http://127.0.0.1:1",
        }
        return daemon.cli("run", "--redirect", "hf", "--", sys.executable, "-c", script, *map(str, arguments), env=env)

    return run


def result(done):
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("repository", "streaming"), [("org/open", True), ("org/gated", False)])
def test_load_dataset_by_name_reads_each_file_once(hub, run, table_corpus, repository, streaming):
    files = {f"data/{name}": (table_corpus.folder / name).read_bytes() for name in table_corpus.names("*.parquet")}
    hub.commit(f"datasets/{repository}", files | {"README.md": b"<h1>A dataset</h1>\n"})
    assert result(run(_LOAD, repository, streaming)) == table_corpus.samples
    assert hub.cdn.requests
    hub.cdn.stop()
    assert result(run(_LOAD, repository, not streaming)) == table_corpus.samples
    assert {request.headers["user-agent"].partition("/")[0] for request in hub.site.requests} == {"rangefetch"}


def test_downloads_work_and_a_gated_file_needs_the_token(hub, run):
    files = {"a b.bin": "0123456789" * 300_000, "sub/config.json": "{}", "empty.txt": "", "README.md": "Text"}
    hub.commit("org/gated", {name: text.encode() for name, text in files.items()})
    assert result(run(_DOWNLOAD, "org/gated")) == [files["a b.bin"], files, 2]
    assert "differs from this run in HF_TOKEN" in run(_DOWNLOAD, "org/gated", token="hf_other").stderr
    refused = run("import os; os.environ['HF_TOKEN'] = 'hf_other'\n" + _DOWNLOAD, "org/gated")
    assert refused.returncode == 1 and "GatedRepoError" in refused.stderr and not refused.stdout
