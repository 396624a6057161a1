from pathlib import Path

import pytest

import rangefetch


@pytest.mark.parametrize(
    "text",
    [
        "0.25 {0} web\n0.75 {1} code\n",
        "\ufeffWeight Prefix\r\n\r\n30\t{0}\r\n# old\r\n70\t{1}\r\n",
        "1e-1 {0} \\\n.9 {1}",
        "1 {0} 3 {1}",
        "{0}\n{1}\n",
    ],
)
def test_a_megatron_blend_names_two_files_for_each_prefix(read, text):
    prefixes = ["s3://bucket/web_text_document", "https://host/c4-0.1_text_document"]
    Path("blend.txt").write_text(text.format(*prefixes))
    assert list(read("blend.txt").sequence) == [prefix + ending for prefix in prefixes for ending in (".bin", ".idx")]


def test_a_bad_line_of_a_blend_is_named(read):
    Path("blend.txt").write_text("0.5 /data/web\n0.5 /data/code\nhalf /data/books\n")
    with pytest.raises(rangefetch.Invalid, match="line 3: 'half /data/books' is not a weight and a prefix"):
        read("blend.txt")


def test_fractions_make_a_blend_whatever_the_prefixes_are_called(read):
    Path("blend.txt").write_text("0.5\t/data/web_v1.1\n")
    assert read("blend.txt").sequence == ("/data/web_v1.1.bin", "/data/web_v1.1.idx")


def test_a_list_of_folders_with_megatron_s_ending_stays_a_list(read):
    Path("long_document").mkdir()
    Path("long_document/a.tar").touch()
    Path("list.txt").write_text("./long_document\n")
    assert read("list.txt").sequence == ("./long_document/a.tar",)
