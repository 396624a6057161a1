"""The arithmetic and the refusals. tests/loaders/test_olmo_plan.py compares with the real loaders."""

import dataclasses
import json
import os
import threading

import click
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rangefetch.cli.steps import planned_reads, step_options
from rangefetch.cluster.share import Share
from rangefetch.corpus import Store
from rangefetch.errors import Invalid
from rangefetch.formats.olmo import plan as olmo_plan
from rangefetch.formats.olmo.core import find_core_run
from rangefetch.formats.olmo.plan import RunReads, Steps
from rangefetch.formats.olmo.run import TrainingRun

A, B, MASK = (f"http://origin.test/{name}.npy" for name in ("a", "b", "mask"))
RUN = TrainingRun(False, (A, B, A), item_size=2, sequence_length=8, batch=4, seed=7, epoch=0, drop_last=False)
SIZES = {A: 16 * 50 + 3, B: 16 * 101, MASK: 8 * 50}


class Sized(Store):
    """Local files as they are, and URLs that have nothing but a size."""

    def __init__(self, sizes=SIZES):
        super().__init__(None)
        self.sizes = sizes

    def prepare(self, locations):
        pass

    def size(self, location):
        return self.sizes[location] if location in self.sizes else super().size(location)


def select(first=1, last=None, **others):
    return Steps((first, last), **others)


def plan(run=RUN, sizes=SIZES, **selection):
    return list(RunReads(run, Sized(sizes), select(**selection)))


def shuffled(count, seed):
    order = np.arange(count, dtype=np.uint32)
    np.random.Generator(np.random.PCG64(seed)).shuffle(order)
    return order


def reads_of(order, run=RUN, sizes=SIZES):
    instances = [(url, at, 16) for url in run.paths for at in range(0, sizes[url] - 15, 16)]
    return [instances[index] for index in order]


@given(
    st.tuples(st.integers(0, 400), st.integers(200, 400)),
    st.integers(1, 4),
    st.integers(1, 3),
    st.booleans(),
    st.integers(1, 30),
    st.integers(0, 30),
    st.data(),
)
def test_any_steps_of_any_ranks_are_those_of_a_plain_model(sizes, world, each, drop_last, first, more, data):
    sizes = dict(zip((A, B), sizes, strict=True))
    ranks = tuple(data.draw(st.sets(st.integers(0, world - 1), min_size=1)))
    run = dataclasses.replace(RUN, batch=world * each, drop_last=drop_last)
    count = sum(sizes[url] // 16 for url in run.paths)
    steps = []
    for epoch in range(first + more):
        order = shuffled(count, run.seed + epoch).tolist()
        order = order[: count - count % world] if drop_last else order + order[: -count % world]
        steps += [order[at : at + run.batch] for at in range(0, len(order), run.batch)]
        if drop_last and len(steps[-1]) < run.batch:
            steps[-2:] = [steps[-2] + steps[-1]]
    wanted = [one for step in steps[first - 1 : first + more] for at, one in enumerate(step) if at % world in ranks]
    found = plan(run, sizes, first=first, last=first + more, ranks=ranks, world_size=world)
    assert found == reads_of(wanted, run, sizes)


def test_a_plan_is_the_same_in_small_blocks_and_a_second_time(monkeypatch):
    whole = plan(ranks=(1,), world_size=2, last=120)
    monkeypatch.setattr(olmo_plan, "_BLOCK", 7)
    again = RunReads(RUN, Sized(), select(ranks=(1,), world_size=2, last=120))
    assert list(again) == list(again) == whole


def test_fast_forwarded_batches_are_passed_over():
    assert plan(dataclasses.replace(RUN, skipped=3), last=2) == plan(first=4, last=5)


def test_a_mask_is_read_after_its_tokens():
    run = dataclasses.replace(RUN, paths=(A,), masks=(MASK,))
    first = int(shuffled(50, 7)[0])
    assert plan(run)[:2] == [(A, 16 * first, 16), (MASK, 8 * first, 8)]


def test_local_files_count_but_are_not_fetched(tmp_path):
    (local := tmp_path / "b.npy").write_bytes(bytes(SIZES[B]))
    run = dataclasses.replace(RUN, paths=(A, str(local), A))
    assert plan(run) == [read for read in plan() if read[0] == A]


def test_sizes_are_asked_together():
    both = threading.Barrier(2)

    class Meeting(Sized):
        def size(self, location):
            both.wait(60)
            return super().size(location)

    assert len(list(RunReads(RUN, Meeting(), select()))) == 201


@pytest.mark.parametrize(
    ("changes", "selection", "message"),
    [
        ({}, {"world_size": 3}, "batch of 4 sequences cannot be split among 3 ranks"),
        ({"paths": (B,), "masks": (MASK,)}, {}, "808 tokens, but its label mask .*mask.npy has 400"),
        ({"sequence_length": 4096}, {}, "0 sequences of 4,096 tokens"),
        ({"core": True}, {}, "counts epochs from 1"),
        ({}, {"last": 10**14}, "over 1,000 epochs of 51 steps"),
    ],
)
def test_a_run_that_cannot_be_is_refused(changes, selection, message):
    with pytest.raises(Invalid, match=message):
        plan(dataclasses.replace(RUN, **changes), **selection)


def test_a_given_order_is_followed_for_its_epoch_only(tmp_path):
    shuffled(201, 99).tofile(path := tmp_path / "order.npy")
    found = plan(first=51, last=52, global_indices=str(path))
    assert found == reads_of([*shuffled(201, 99)[200:], *shuffled(201, 8)[:4]])


def test_an_order_of_billions_is_not_loaded(tmp_path):
    count, path = 4_000_000_000, tmp_path / "order.npy"
    with path.open("wb") as file:  # Sparse: 16 GB, of which only the ends are there.
        file.write(np.array([count - 1, 5, 0, 2**31], np.uint32).tobytes())
        file.seek(4 * (count - 100))
        file.write(np.arange(100, 200, dtype=np.uint32).tobytes())
    found = plan(dataclasses.replace(RUN, paths=(A,)), {A: 16 * count}, last=1, global_indices=str(path))
    path.unlink()
    assert [offset for _, offset, _ in found] == [16 * (count - 1), 80, 0, 2**35]


DAMAGE = {
    "has 800 bytes, where this run's order has 201 entries": lambda order: order[:-1],
    "has 0 bytes": lambda order: order[:0],
    "137-200 hold more zeros": lambda order: order * (np.arange(201) < 150),
    "0-200 hold more zeros": lambda order: order * (np.arange(201) > 9),
    "names instance 201, but the data has 201": lambda order: order + 1,
}


@pytest.mark.parametrize("message", DAMAGE)
def test_a_damaged_order_is_refused(tmp_path, message):
    DAMAGE[message](shuffled(201, 7)).astype(np.uint32).tofile(path := tmp_path / "order.npy")
    with pytest.raises(Invalid, match=message):
        plan(global_indices=str(path))


def test_an_order_that_is_rewritten_under_the_map_is_an_error_and_no_crash(tmp_path):
    shuffled(201, 7).tofile(path := tmp_path / "order.npy")
    reads = RunReads(RUN, Sized(), select(global_indices=str(path)))
    os.truncate(path, 0)
    with pytest.raises(Invalid, match="changed while it was being read"):
        list(reads)


def test_the_runs_own_file_saves_the_shuffle(tmp_path, monkeypatch):
    expected = plan()
    shuffled(201, 7).tofile(tmp_path / "global_indices.npy")
    monkeypatch.delattr(olmo_plan, "ShuffledOrder")
    assert plan(dataclasses.replace(RUN, order_folder=str(tmp_path))) == expected


@pytest.mark.parametrize("left", [shuffled(201, 8), shuffled(200, 7), np.zeros(201, np.uint32)])
def test_a_file_left_by_another_epoch_or_half_written_is_passed_by(tmp_path, left):
    left.tofile(tmp_path / "global_indices.npy")
    assert plan(dataclasses.replace(RUN, order_folder=str(tmp_path))) == plan()


# From the command line

OLMO = {
    "seed": 7,
    "global_train_batch_size": 4,
    "model": {"max_sequence_length": 8},
    "data": {"paths": [A, B, A]},
}
CORE = {
    "dataset": {"paths": [A, B, A], "sequence_length": 8, "tokenizer": {"vocab_size": 65536}},
    "data_loader": {"global_batch_size": 32, "seed": 6},
}
CORE_FLAGS = ("--sequence-length", "8", "--batch-tokens", "32", "--dtype", "UINT16", "--seed", "6")


@pytest.fixture
def ask(tmp_path, monkeypatch):
    """`ask(config, *flags)` is the plan. A config that is text is saved as a mix."""
    monkeypatch.chdir(tmp_path)

    def ask(config, *flags, share=None, others=(), encoding="utf-8"):
        name, text = ("mix.txt", config) if isinstance(config, str) else ("config.json", json.dumps(config))
        (tmp_path / name).write_text(text, encoding)
        given = []
        command = click.command()(step_options(lambda steps: given.append(steps)))
        command.main(list(flags), standalone_mode=False)
        reads = planned_reads(given[0], [name, *others], Sized(), mix_base="http://origin.test", share=share)
        return reads and list(reads)

    return ask


def test_without_such_an_option_there_is_no_plan(ask):
    assert ask(OLMO) is None


@pytest.mark.parametrize(
    ("flags", "selection"),
    [
        (["--steps", "20"], {"last": 20}),
        (["--steps", " 3 - 4 "], {"first": 3, "last": 4}),
        (["--steps", "60-"], {"first": 60, "last": 102}),
        (["--follow"], {"last": 51}),
        (["--epoch", "0"], {"last": 51}),
        (["--epoch", "1"], {"first": 52}),
        (["--world-size", "4", "--ranks", "3, 0-1,1"], {"world_size": 4, "ranks": (0, 1, 3)}),
        (["--world-size", "2"], {"world_size": 2, "ranks": (0, 1)}),
    ],
)
def test_options_choose_the_steps_and_ranks(ask, flags, selection):
    assert ask(OLMO, *flags) == plan(**selection)


def test_a_share_is_a_block_of_ranks(ask):
    assert ask(OLMO, "--world-size", "4", share=Share(1, 2)) == plan(world_size=4, ranks=(2, 3))


def test_olmo_core_is_said_by_its_config_or_by_flags_and_a_mix(ask):
    expected = reads_of(shuffled(201, 7)[:200])
    assert ask(CORE, "--follow", encoding="utf-8-sig") == expected
    assert ask("x,a.npy\r\ny,b.npy\r\nx,a.npy\r\n", *CORE_FLAGS) == expected
    by_name = CORE | {"dataset": CORE["dataset"] | {"paths": None, "mix": "mine"}}
    assert ask(by_name, "--follow", others=["mix.txt"]) == expected


def test_a_path_through_the_daemon_stands_for_its_url(origin, daemon, tmp_path):
    url = origin.add("a.npy", bytes(16 * 6))
    (config := tmp_path / "config.json").write_text(json.dumps(core(paths=[daemon.address(url)])))
    assert daemon.cli("prefetch", str(config), "--steps", "3").returncode == 0
    origin.stop()
    assert daemon.get(url).body == bytes(16 * 6)


def core(**dataset):
    return CORE | {"dataset": CORE["dataset"] | dataset}


@pytest.mark.parametrize(
    ("config", "flags", "message"),
    [
        *((OLMO, ["--steps", bad], "Steps count from 1") for bad in ("0", "0-5", "5-4", "-5", "1:5", "")),
        *((OLMO, ["--ranks", bad], "is not like 3") for bad in ("1-", "3-1", "a", "0,,1", "0-99999999999")),
        (OLMO, ["--ranks", "1"], "Add --world-size"),
        (OLMO, ["--ranks", "2", "--world-size", "2"], "no rank 2 in a world of 2"),
        (OLMO, ["--seed", "1"], "--seed is for a corpus without a config"),
        (OLMO, ["--global-indices", "absent.npy"], "absent.npy .* No such file"),
        (OLMO, ["--global-indices", A], "takes a local file"),
        ("x,a.npy", CORE_FLAGS[:4], "add --dtype, --seed"),
        ("x,a.npy", [*CORE_FLAGS, "--batch-tokens", "33"], "33; expected a multiple of the sequence length"),
        (core(_CLASS_="olmo_core.data.NumpyVSLDatasetConfig"), ["--follow"], "is NumpyVSLDatasetConfig"),
        (core(source_mixture_config={"seed": 1}), ["--follow"], "is a source mixture"),
        (core(sequence_length=None), ["--follow"], "config.json: dataset.sequence_length is missing"),
        (core(max_target_sequence_length=12), ["--follow"], "is 12; expected a multiple"),
        (core(label_mask_paths=[MASK]), ["--follow"], "3 paths but 1 label_mask_paths"),
        (core(paths=None, mix="mine"), ["--follow"], "mixes/mine.txt as a second argument"),
    ],
)
def test_a_mistake_is_named(ask, config, flags, message):
    with pytest.raises((Invalid, click.BadParameter), match=message):
        ask(config, *flags)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("**.npy", ["._part-3.npy", "a/part-0.npy", "a/val-part-1.npy", "part-2.npy", "part-[4].npy"]),
        ("**/part-*.npy", ["._part-3.npy", "a/part-0.npy", "a/val-part-1.npy", "part-2.npy", "part-[4].npy"]),
        ("part-*", ["part-2.npy", "part-[4].npy"]),
        ("*[4].npy", ["part-[4].npy"]),
    ],
)
def test_a_glob_in_an_olmo_core_config_matches_what_olmo_core_finds(tmp_path, caplog, pattern, names):
    (tmp_path / "data/a").mkdir(parents=True)
    for name in ("a/part-0.npy", "a/val-part-1.npy", "part-2.npy", "._part-3.npy", "part-[4].npy"):
        (tmp_path / "data" / name).touch()
    (config := tmp_path / "config.json").write_text(
        json.dumps(core(paths=[f"{tmp_path}/data/{pattern}"], expand_glob=True))
    )
    run = find_core_run([str(config)], Store(None), (), {})
    assert list(run.paths) == [f"{tmp_path}/data/{name}" for name in names]
    assert ("will train on" in caplog.text) == ("._part-3.npy" in names)


def test_an_olmo_core_glob_goes_through_every_link_but_not_in_circles(tmp_path):
    (tmp_path / "data/real").mkdir(parents=True)
    (tmp_path / "data/real/a.npy").touch()
    (tmp_path / "data/again").symlink_to("real")
    (tmp_path / "data/real/up").symlink_to("..")
    (config := tmp_path / "config.json").write_text(
        json.dumps(core(paths=[f"{tmp_path}/data/**.npy"], expand_glob=True))
    )
    run = find_core_run([str(config)], Store(None), (), {})
    assert run.paths == (f"{tmp_path}/data/again/a.npy", f"{tmp_path}/data/real/a.npy")
