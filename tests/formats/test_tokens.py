import gzip
import tracemalloc

import numpy as np
import pytest
import zstandard

from tests.check.datasets import VOCABULARY, check, codes, parquet_of, tokens


@pytest.fixture
def path(tmp_path):
    return tmp_path / "part.npy"


def config(path, dtype="uint16", more=""):
    text = f"model: {{vocab_size: {VOCABULARY}, embedding_size: 50304, max_sequence_length: 100}}\n"
    path.with_name("run.yaml").write_text(f"{text}data:\n  memmap_dtype: {dtype}\n  paths: [{path}]\n{more}")
    return path.with_name("run.yaml")


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "int32", "int64", ">u4"])
@pytest.mark.parametrize("ids", [tokens(5000), np.arange(5000), tokens(5000) % 256, np.ones(5000), tokens(3)])
def test_healthy_tokens_raise_no_alarm(path, dtype, ids):
    ids.astype(dtype).tofile(path)
    bare = check(path, dtype=dtype, vocab_size=VOCABULARY)
    np.save(path, ids.astype(dtype))
    headed = check(path, vocab_size=VOCABULARY)
    assert (bare.findings, bare.tokens, bare.sound) == (headed.findings, headed.tokens, 1) == ((), len(ids), 1)


@pytest.mark.parametrize("dtype", ["uint16", "uint32", "uint64"])
def test_without_a_dtype_one_is_guessed_and_said_to_be(path, dtype):
    tokens(5000, dtype).tofile(path)
    report = check(path, vocab_size=VOCABULARY)
    assert (report.findings, report.tokens) == ((), 5000)
    assert list(report.formats) == [f"{dtype} tokens (dtype guessed)"]


@pytest.mark.parametrize(("dtype", "bad"), [("uint16", VOCABULARY), ("uint32", 2**32 - 1), ("int64", -100)])
@pytest.mark.parametrize("at", [0, 524_288, 699_999])
def test_one_bad_id_is_found_wherever_it_is(path, dtype, bad, at):
    ids = tokens(700_000, dtype)
    ids[at] = bad
    ids.tofile(path)
    assert check(path, dtype=dtype).ok
    (finding,) = check(path, dtype=dtype, vocab_size=VOCABULARY).findings
    assert (finding.code, finding.found) == ("id-outside-vocabulary", str(bad))
    assert finding.place == f"token {at:,} (byte {at * ids.itemsize:,})"


def test_a_negative_id_is_found_even_if_the_vocabulary_is_wider_than_the_dtype(path):
    np.save(path, np.array([5, -25536], "int16"))
    assert check(path, vocab_size=VOCABULARY).findings[0].found == "-25536"


@pytest.mark.parametrize(
    ("written", "said"),
    [("uint32", "uint16"), ("uint16", "uint32"), ("uint64", "uint16"), ("uint32", "uint64")],
)
@pytest.mark.parametrize("scale", [1, 2])
def test_the_wrong_dtype_is_told_from_the_first_page(path, written, said, scale):
    (tokens(4000) * (1 if written == "uint16" else scale)).astype(written).tofile(path)
    (finding,) = check(path, dtype=said).findings
    assert finding.code == "wrong-dtype" and finding.found.endswith(f"likely {written}")


@pytest.mark.parametrize("dtype", [None, "uint32"])
def test_a_size_that_fits_no_dtype(path, dtype):
    path.write_bytes(tokens(1000, "uint32").tobytes()[:-2])
    assert codes(check(path, dtype=dtype)) == ["error wrong-size"]


def test_a_header_that_disagrees_with_the_file(path):
    np.save(path, tokens(1000))
    whole = path.read_bytes()
    assert codes(check(path, dtype="uint16")) == ["error wrong-dtype"]
    for data, code in ((whole[:-4], "truncated"), (whole + b"x", "wrong-size"), (whole[:40], "bad-header")):
        path.write_bytes(data)
        assert codes(check(path)) == [f"error {code}"]


def test_what_cannot_be_read_is_unchecked_and_not_sound(path):
    np.save(path, np.array([{}], object))
    path.with_name("a.parquet").write_bytes(parquet_of(100))
    np.save(path.with_name("b.npy"), np.ones(9))
    report = check(path.parent, vocab_size=9)
    assert (codes(report), report.sound, report.ok) == (["unchecked unchecked"] * 3, 0, True)


def test_a_config_supplies_the_dtype_and_both_limits(path):
    ids = tokens(1000, "uint32")
    for bad, expected in ((1, []), (50_303, ["warning"]), (50_304, ["error"])):
        ids[500] = bad
        ids.tofile(path)
        assert [finding.severity for finding in check(config(path, "uint32")).findings] == expected
    assert check(config(path, "uint32"), structure_only=True).ok
    assert codes(check(config(path))) == ["error wrong-dtype"]


def test_olmo_expects_no_header_and_at_least_one_instance(path):
    np.save(path, tokens(50, "uint16"))
    assert codes(check(config(path))) == ["error unexpected-header", "warning no-instance"]


def test_a_hole_of_zeros_is_a_warning(path):
    ids = tokens(300_000, "uint16")
    ids[100_000:200_000] = 0
    ids.tofile(path)
    assert codes(check(config(path))) == ["warning zeros"]


@pytest.mark.parametrize(
    ("mask", "expected"),
    [(bytes(1050), []), (bytes(1049), ["warning wrong-size"]), (bytes(999), ["error wrong-size"])],
    ids=["same", "same instances", "fewer instances"],
)
def test_a_label_mask_must_be_as_long_as_its_tokens(path, mask, expected):
    tokens(1050, "uint16").tofile(path)
    path.with_name("mask.npy").write_bytes(mask)
    assert codes(check(config(path, more=f"  label_mask_paths: [{path.parent}/mask.npy]\n"))) == expected


def test_a_scan_takes_flat_memory(path):
    with path.open("wb") as file:
        file.write(tokens(10_000, "uint32").tobytes())
        file.truncate(256 << 20)
    tracemalloc.start()
    try:
        report = check(path, dtype="uint32", vocab_size=VOCABULARY)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert report.tokens == 64 << 20 and peak < 16 << 20


@pytest.mark.parametrize("dtype", [None, "uint16", "uint32"])
@pytest.mark.parametrize(
    ("data", "code"),
    [
        (gzip.compress(tokens(5000, "uint16").tobytes()), "compressed"),
        (zstandard.compress(tokens(5000, "uint16").tobytes()), "compressed"),
        (b"PK\x03\x04" + tokens(5000, "uint16").tobytes(), "compressed"),
        (b"404: Not Found", "error-reply"),
        (b'{"error": "Entry not found"}', "error-reply"),
        (b"<!-- sign in -->\n<html></html>\n", "error-reply"),
        ('{"text": "d\u00e9j\u00e0 vu"}\n'.encode() * 2000, "error-reply"),
    ],
    ids=["gzip", "zstd", "zip", "message", "json", "page", "documents"],
)
def test_archives_and_text_do_not_pass_for_tokens(path, data, code, dtype):
    path.write_bytes(data)
    assert codes(check(path, dtype=dtype)) == [f"error {code}"]
    renamed = path.rename(path.with_name("LICENSE")).parent
    assert codes(check(renamed, dtype=dtype, vocab_size=9)) == ["unchecked unchecked"]


def test_tokens_that_resemble_text_or_gzip_are_tokens(path):
    path.write_bytes(b"Tokens of one byte are text.\n" * 50)
    assert check(path, dtype="uint8", vocab_size=256).sound == 1
    path.write_bytes(b"\x1f\x8b" + tokens(5000, "uint16").tobytes())
    assert check(path, dtype="uint16").sound == 1


def test_a_file_that_was_allocated_but_never_filled_is_noticed_without_a_scan(path):
    np.zeros(100_000, "uint16").tofile(path)
    assert codes(check(path, dtype="uint16")) == ["warning zeros"]
    np.save(path, np.zeros(100_000, "uint16"))
    assert codes(check(path)) == ["warning zeros"]


def test_a_file_in_two_configs_has_to_suit_both(path):
    tokens(5000, "uint16").tofile(path)
    right = config(path).rename(path.with_name("right.yaml"))
    report = check(right, config(path, "uint32"))
    assert codes(report) == ["error wrong-dtype"] and "run.yaml" in report.findings[0].advice


@pytest.mark.parametrize("name", ["_SUCCESS", "train_$folder$", ".gitkeep", "part.npy.done"])
def test_a_marker_may_be_empty(tmp_path, name):
    (tmp_path / name).touch()
    assert check(tmp_path / name).findings == ()


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_labels_that_are_mostly_ignored_keep_their_dtype(path, dtype):
    np.where(np.arange(5000) % 10, -100, tokens(5000)).astype(dtype).tofile(path)
    assert check(path, dtype=dtype).findings == ()
    assert codes(check(path, dtype=dtype, vocab_size=VOCABULARY)) == ["error id-outside-vocabulary"]


def test_a_tiny_vocabulary_with_a_special_token_keeps_its_dtype(path):
    bases = tokens(5000, "uint16") % 4
    bases[::512] = 30
    bases.tofile(path)
    assert check(path, dtype="uint16", vocab_size=32).findings == ()
