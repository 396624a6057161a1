import pytest

from rangefetch.parsers import samples
from rangefetch.parsers.tar import Kind, Member


def grouped(*names):
    members = [Member(name, Kind.DIRECTORY if name.endswith(".d") else Kind.FILE, 0, 0) for name in names]
    return list(samples.group(members))


@pytest.mark.parametrize(
    ("name", "parts"),
    [
        ("a.jpg", ("a", "jpg")),
        ("v1.0/a.seg.PNG", ("v1.0/a", "seg.png")),
        ("./a.jpg", ("./a", "jpg")),
        ("__init__.py", ("__init__", "py")),
        ("README", None),
        ("v1.0/README", None),
        ("._a.jpg", None),
        ("photos/._a.jpg", None),
        ("photos/.DS_Store", None),
        ("__meta__/a.json", None),
    ],
)
def test_a_name_splits_at_the_first_dot_of_its_last_step(name, parts):
    assert samples.split_name(name) == parts


def test_what_is_left_out_does_not_split_a_sample():
    first, second = grouped("._a.jpg", "a.jpg", "._a.txt", ".DS_Store", "x.d", "a.txt", "b.jpg")
    assert [(extension, member.name) for extension, member in first.fields] == [
        ("jpg", "a.jpg"),
        ("txt", "a.txt"),
    ]
    assert [(sample.key, sample.first, sample.last) for sample in (first, second)] == [
        ("a", 1, 5),
        ("b", 6, 6),
    ]


def test_only_consecutive_members_share_a_sample():
    assert [sample.key for sample in grouped("a.jpg", "b.jpg", "a.txt")] == ["a", "b", "a"]


def test_a_repeated_extension_is_reported():
    assert [sample.repeated for sample in grouped("a.jpg", "a.JPG", "b.jpg")] == ["jpg", None]
