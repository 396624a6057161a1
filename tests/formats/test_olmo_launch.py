import pytest
import yaml

from rangefetch import Invalid
from rangefetch.formats.olmo.launch import Launch

CONFIG = """
seed: 1
rate: 1e-3
word: "1e-3"
base: s3://bucket/v1
save_folder: ${oc.env:SAVED}
load_path: null
global_train_batch_size: 8
data:
  seed: ${seed}
  paths: ["${base}/a.npy", local.npy]
evaluators:
  - data: {datasets: {wiki: [gs://other/w.npy]}}
"""


@pytest.fixture
def launch(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SAVED", str(tmp_path))
    (tmp_path / "run.yaml").write_text(CONFIG)
    return lambda launcher="", overrides="": Launch([*launcher.split(), "train.py", "run.yaml", *overrides.split()])


def test_only_the_datas_urls_change_and_overrides_decide_the_order(launch, tmp_path):
    (folder := tmp_path / "copy").mkdir()
    started = launch("", "--seed=7 --base=https://host --data.drop-last --data.label_mask_paths=[s3://b/m,m]")
    assert (started.run.seed, started.run.drop_last, started.run.paths[0]) == (7, True, "https://host/a.npy")
    words = started.command(str(folder), lambda url: f"via {url}")
    assert words == ["train.py", str(folder / "run.yaml"), "--seed=7", "--base=https://host", "--data.drop-last"]
    copy = yaml.safe_load(text := (folder / "run.yaml").read_text())
    assert copy["data"] == {
        "seed": "${seed}",
        "paths": ["via https://host/a.npy", "local.npy"],
        "label_mask_paths": ["via s3://b/m", "m"],
    }
    assert copy["evaluators"][0]["data"]["datasets"] == {"wiki": ["via gs://other/w.npy"]}
    assert 'rate: 1e-3\nword: "1e-3"\nbase: s3://bucket/v1\n' in text


@pytest.mark.parametrize(
    ("launcher", "environ", "expected"),
    [
        ("torchrun --nproc-per-node 4", {}, (4, None)),
        ("torchrun --nproc_per_node=gpu", {}, (1, None)),
        ("torchrun --nnodes=4 --nproc_per_node 2 --node-rank 3", {}, (8, (6, 7))),
        ("python", {"WORLD_SIZE": "8", "RANK": "5"}, (8, (5,))),
    ],
)
def test_the_launcher_says_which_ranks_are_this_nodes(launch, launcher, environ, expected):
    steps = launch(launcher).steps(environ)
    assert (steps.world_size, steps.ranks) == expected
    with pytest.raises(Invalid, match="--node-rank"):
        launch("torchrun --nnodes 4 --nproc-per-node 2").steps({})


@pytest.mark.parametrize(
    ("overrides", "first"),
    [
        ("", 1),
        ("--load_path=s3://saved/step500-unsharded/", 501),
        ("--load_path=latest", 31),
        ("--try_load_latest_save", 201),
        ("--load_path=${path.last_checkpoint:${save_folder}}", 201),
        ("--load_path=step30 --reset_trainer_state", 1),
    ],
)
def test_a_resumed_run_is_fetched_ahead_from_its_checkpoint(launch, tmp_path, overrides, first):
    for name in ("step30", "step200"):
        (tmp_path / name).mkdir()
    (tmp_path / "latest").symlink_to("step30")
    assert launch("", overrides).steps({}).steps == (first, None)
