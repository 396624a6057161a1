from hypothesis import given
from hypothesis import strategies as st

from rangefetch.parsers import samples, tar_index
from rangefetch.parsers.tar import Defect, Flaw, Kind, Listing, Member

names = st.sampled_from(["a.jpg", "a.txt", "b.jpg", "._b.jpg", "c", "", "é/\udcff.x"])
kinds = st.sampled_from([Kind.FILE] * 6 + list(Kind))
defects = st.none() | st.builds(Defect, st.sampled_from(Flaw), st.integers(0, 2**50), st.text(), st.text())


@given(st.lists(st.tuples(names, kinds, names), max_size=12), st.integers(1, 40), defects)
def test_an_index_gives_back_the_listing_and_its_samples(pattern, repeats, defect):
    members = [Member(name, kind, 2**33 * n, n, link) for n, (name, kind, link) in enumerate(pattern * repeats)]
    index = tar_index.TarIndex(tar_index.encode(Listing(members, defect), "v"))
    assert (list(index.members()), index.member_count, index.defect) == (members, len(members), defect)
    found = [index.sample(number) for number in range(index.sample_count)]
    assert [(s.key, s.fields) for s in found] == [(s.key, s.fields) for s in samples.group(members)]
    for name, last in {member.name: member for member in members}.items():
        earlier = [member for member in members[: members.index(last)] if member.name == name]
        assert index.find(name) == last
        assert index.find(name, before=last.offset) == (earlier[-1] if earlier else None)
    assert index.find("absent") is None
    assert index.find("\ud800") is None


def test_an_index_is_compact():
    members = [
        Member(f"{n // 2:09}.{'jpg' if n % 2 else 'txt'}", Kind.FILE, n * 60_416, n * 7919 % 50_000)
        for n in range(20_000)
    ]
    assert len(tar_index.encode(Listing(members, None), "v")) < 12 * len(members)


def test_damage_another_version_or_another_format_is_no_index():
    data = tar_index.encode(Listing([Member("a.txt", Kind.FILE, 512, 1)], None), "v")
    assert tar_index.is_sound(data, "v")
    assert not tar_index.is_sound(data, "w")
    for at in range(len(data)):
        assert not tar_index.is_sound(data[:at], "v")
        assert not tar_index.is_sound(data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :], "v")
