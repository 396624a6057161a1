"""Plans against what the real loaders ask of an origin."""

import contextlib
import itertools
import json

import numpy as np
import pytest
import yaml

from rangefetch.cli.steps import planned_reads
from rangefetch.corpus import Store
from rangefetch.formats.olmo import plan as olmo_plan
from rangefetch.formats.olmo.plan import Steps
from tests.loaders.corpora import SEQUENCE, tokens
from tests.loaders.processes import run

LENGTH = 64


def train_olmo(config_file, rank, world_size, steps=None):
    """The loader that OLMo's own training script builds. Returns each step's tokens."""
    from olmo.config import TrainConfig
    from olmo.data import build_train_dataloader

    config = TrainConfig.load(config_file)
    config.device_train_batch_size = config.global_train_batch_size // world_size
    loader = build_train_dataloader(config, world_size=world_size, rank=rank, fs_local_rank=0)
    loader.dataset.num_threads = 0  # Threads would read ahead, and out of order.
    return [batch["input_ids"].tolist() for batch in itertools.islice(loader, steps)]


def train_core(config_file, dataset_options, rank, world_size, epochs):
    """Saves the config as OLMo-core's trainer does, and reads whole epochs. Returns the number of steps."""
    from olmo_core.data import NumpyDataLoaderConfig, NumpyFSLDatasetConfig, TokenizerConfig

    work_dir = str(config_file.parent)
    dataset = NumpyFSLDatasetConfig(
        sequence_length=LENGTH, tokenizer=TokenizerConfig.dolma2(), work_dir=work_dir, **dataset_options
    )
    settings = NumpyDataLoaderConfig(global_batch_size=6 * LENGTH, seed=34521, num_threads=0)
    saved = {"dataset": dataset.as_config_dict(), "data_loader": settings.as_config_dict()}
    config_file.write_text(json.dumps(saved))
    loader = settings.build(dataset.build())
    loader.dp_rank, loader.dp_world_size = rank, world_size
    steps = 0
    for epoch in range(1, epochs + 1):
        loader.reshuffle(epoch)
        steps += sum(1 for _ in loader)
        loader.reset()
    return steps


def save_olmo_config(folder, data, length=LENGTH, batch=6, **top):
    config = {
        "save_folder": str(folder / "run"),
        "save_overwrite": True,
        "global_train_batch_size": batch,
        "model": {"max_sequence_length": length},
        "data": {"memmap_dtype": "uint32", "num_workers": 0, "pin_memory": False} | data,
    }
    (folder / "config.yaml").write_text(yaml.safe_dump(config | top))
    return folder / "config.yaml"


@pytest.fixture
def files(origin):
    """Token files with unread tails, one too short for an instance, and their masks."""
    parts, masks = [], []
    for number, count in enumerate((23, 0, 41, 13)):
        data = tokens(count * LENGTH + 9, number, "uint32")
        parts.append(origin.add(f"part-{number}.npy", data.tobytes()))
        masks.append(origin.add(f"mask-{number}.npy", (data % 2 == 0).tobytes()))
    return parts, masks


def asked(origin):
    spans = ((one.key, *one.span(1 << 40)) for one in origin.requests if one.method == "GET")
    return [(origin.url(key), start, end - start) for key, start, end in spans]


def planned(daemon, *corpus, **options):
    store = Store(lambda: contextlib.nullcontext(daemon.client()))
    return list(planned_reads(Steps(**options), [str(one) for one in corpus], store))


@pytest.mark.parametrize("drop_last", [False, True])
@pytest.mark.parametrize("layout", ["repeats and masks", "datasets"])
def test_the_plan_is_what_olmo_asks_for(origin, daemon, files, tmp_path, monkeypatch, layout, drop_last):
    parts, masks = files
    if layout == "datasets":
        data, top = {"datasets": {"web": parts[:2], "code": parts[2:]}, "seed": 3}, {"epoch": 2}
    else:
        data, top = {"paths": [*parts, parts[0]], "label_mask_paths": [*masks, masks[0]]}, {"seed": 11}
    config = save_olmo_config(tmp_path, data | {"drop_last": drop_last}, **top)
    run(train_olmo, config, 1, 3)
    expected, rank = asked(origin), {"ranks": (1,), "world_size": 3}
    assert len(expected) > 20

    saved = tmp_path / "run/train_data/global_indices.npy"
    with monkeypatch.context() as patch:
        patch.delattr(olmo_plan, "ShuffledOrder")  # The run's own file is found, and recognized.
        assert planned(daemon, config, **rank) == expected
    moved = saved.rename(tmp_path / "order.npy")
    assert planned(daemon, config, **rank, global_indices=str(moved)) == expected
    assert planned(daemon, config, **rank) == expected


@pytest.mark.parametrize("variant", ["plain", "masks and permuted files", "longer target"])
def test_the_plan_is_what_olmo_core_asks_for(origin, daemon, files, tmp_path, monkeypatch, variant):
    parts, masks = files
    options = {
        "plain": {},
        "masks and permuted files": {"label_mask_paths": masks, "source_permutation_seed": 5},
        "longer target": {"max_target_sequence_length": 4 * LENGTH},
    }[variant]
    config = tmp_path / "config.json"
    steps = run(train_core, config, {"paths": parts} | options, 1, 2, epochs=2)
    expected, chosen = asked(origin), {"steps": (1, steps), "ranks": (1,), "world_size": 2}
    assert len(expected) > 60

    with monkeypatch.context() as patch:
        patch.delattr(olmo_plan, "ShuffledOrder")
        assert planned(daemon, config, **chosen) == expected
    for saved in tmp_path.glob("global_indices*"):
        saved.unlink()
    assert planned(daemon, config, **chosen) == expected


def test_a_mix_that_the_config_names_is_found_in_olmo_core(start_origin, daemon, tmp_path):
    def any_file(request, reply):
        origin.objects.setdefault(request.key, bytes(4 * LENGTH * (2 + len(request.key) % 5)))
        return origin.reply(request)

    origin, config = start_origin(fault=any_file), tmp_path / "config.json"
    run(train_core, config, {"mix": "v3-small-ppl-validation", "mix_base_dir": origin.base}, 0, 1, epochs=1)
    expected = asked(origin)
    assert len({url for url, _, _ in expected}) > 5
    assert planned(daemon, config, epoch=1) == expected


def test_olmo_runs_the_prefetched_steps_without_the_origin(origin, daemon, tmp_path):
    shards = {origin.url(key): origin.add_virtual(key, (1 << 30) + 400) for key in ("a.npy", "b.npy", "c.npy")}
    config = save_olmo_config(tmp_path, {"paths": list(shards)}, SEQUENCE, batch=16)
    origin.latency = 0.2  # Beside an instant origin, a busy machine's pauses look like stalls and are hedged.
    done = daemon.cli("prefetch", config, "--steps", 20, "--ranks", 1, "--world-size", 2)
    assert done.returncode == 0, done.stderr
    downloaded = origin.bytes_sent

    origin.clear_log()
    origin.latency = 0
    through_daemon = run(train_olmo, config, 1, 2, steps=20, env={"http_proxy": daemon.base})
    assert origin.requests == []

    assert through_daemon == run(train_olmo, config, 1, 2, steps=20)
    read = np.array(through_daemon, np.uint32).nbytes
    assert read == 20 * 8 * 16384 == sum(length for _, _, length in asked(origin))
    print(f"downloaded {downloaded:,} bytes for {read:,} read")
    assert downloaded <= 1.1 * read
