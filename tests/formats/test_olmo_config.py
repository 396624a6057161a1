from pathlib import Path

import pytest

from rangefetch import Invalid
from rangefetch.formats.olmo.files import OlmoMask, OlmoTokens

CONFIG = """\
run_name: tiny
seed: 7
root: https://host/${run_name}
save_folder: ${oc.env:RANGEFETCH_TEST_SCRATCH,/scratch}/${run_name}
global_train_batch_size: 1_024
model: {max_sequence_length: 4096, vocab_size: 100278, embedding_size: 100352}
evaluators:
  - {label: piqa, type: downstream}
  - label: ppl
    data:
      datasets: {z: [s3://bucket/z.npy], a: [s3://bucket/a.npy]}
data:
  drop_last: true
  memmap_dtype: uint32
  paths:
    - ${root}/a.npy
    - https://host/b.npy
    - ${.0}
"""


def test_an_olmo_config_gives_its_files_and_settings(read):
    Path("run").write_text(CONFIG)
    corpus = read("run")
    (config,) = corpus.configs
    paths = ("https://host/tiny/a.npy", "https://host/b.npy", "https://host/tiny/a.npy")
    assert config.paths == corpus.sequence == paths
    assert corpus.urls == [*paths[:2], "s3://bucket/a.npy", "s3://bucket/z.npy"]
    assert (config.seed, config.batch, config.drop_last) == (7, 1024, True)
    assert config.order_folder == "/scratch/tiny/train_data"
    assert corpus.shards[0].facts == OlmoTokens("uint32", 4096, 100278, 100352)
    assert corpus.shards[-1].facts.dtype == "uint16"


def test_masks_globs_and_the_data_seed(read):
    for name in ("b.npy", "a.npy"):
        Path(name).write_bytes(b"\0\0")
    Path("c.yaml").write_text(
        "save_folder: ${oc.env:RANGEFETCH_TEST_UNSET}\nmodel: {vocab_size: 9, embedding_size: null}\n"
        "data:\n  seed: 0\n  paths: ${path.glob:*.npy}\n  label_mask_paths: [a.mask, b.mask]\n"
    )
    corpus = read("c.yaml")
    (config,) = corpus.configs
    assert (config.seed, config.order_folder, corpus.shards[0].facts.embedding_size) == (0, None, 9)
    assert corpus.sequence == ("a.npy", "b.npy")
    assert corpus.shards[-1].facts == OlmoMask("b.npy", 2, 1024)


def test_a_python_tag_is_never_run(read):
    Path("c.yaml").write_text(CONFIG + "hook: !!python/object/apply:os.mkdir [ran]\n")
    assert len(read("c.yaml").shards) == 4
    assert not Path("ran").exists()


ALIASES = "a0: &a0 {k: 1}\n" + "".join(f"a{n + 1}: &a{n + 1} {{<<: [*a{n}, *a{n}]}}\n" for n in range(60))
DOUBLING = "d0: xx\n" + "".join(f"d{n + 1}: ${{d{n}}}${{d{n}}}\n" for n in range(30))


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("data:\n  paths:\n\t- a.npy\n", "line 3 is not valid YAML"),
        ("data:\n  paths: a.npy\n", r"data\.paths is 'a\.npy'; expected a list"),
        ("data:\n  paths: [a.npy, 7]\n", r"data\.paths\[1\] is 7"),
        ("data:\n  paths: [a.npy, 'http://:1/']\n", r"data\.paths\[1\]: .*no valid host"),
        ("data:\n  paths: ['${gone}/a.npy']\n", "refers to 'gone'"),
        ("data:\n  paths: ['${oc.env:RANGEFETCH_TEST_UNSET}']\n", "RANGEFETCH_TEST_UNSET is not set"),
        ("data:\n  paths: ['${eval:1+1}']\n", "calls 'eval'"),
        ("x: ${y}\ny: ${x}\ndata:\n  paths: ['${x}']\n", "refers to itself"),
        (DOUBLING + "data:\n  paths: ['${d30}']\n", "expands to more than"),
        (ALIASES + "data:\n  paths: [a.npy]\n", "over the limit"),
        ("data:\n  paths: " + "[" * 100_000, "(over the limit|nesting)"),
        ("data:\n  paths: [a.npy]\n  datasets: {a: [b.npy]}\n", "both paths and datasets"),
        ("data:\n  paths: [a.npy]\n  label_mask_paths: [a, b]\n", "1 paths but 2"),
        ("data:\n  paths: [a.npy]\n  memmap_dtype: object\n", "memmap_dtype"),
        ("data:\n  paths: []\n", "neither data.paths nor data.datasets"),
        ("model:\n  d_model: 8\n", "of an OLMo config"),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_config_is_refused_with_the_place_and_the_cause(read, text, cause):
    Path("c.yaml").write_text(text)
    with pytest.raises(Invalid, match=rf"^c\.yaml.*{cause}"):
        read("c.yaml")


def test_a_config_may_start_with_pages_of_comments(read, tmp_path):
    (tmp_path / "run.yaml").write_text("# notes\n" * 5000 + "data:\n  paths: [a.npy]\n")
    assert read("run.yaml").sequence == ("a.npy",)
