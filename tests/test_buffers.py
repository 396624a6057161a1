from rangefetch import buffers

MIB = 2**20


def test_a_part_is_lent_again_only_when_its_last_view_is_gone():
    arena = buffers.Arena(2 * MIB)
    first, second = arena.take(MIB), arena.take(MIB - 1)
    first[0] = 7
    assert len(second) == MIB - 1
    piece = first[5:9]
    del first
    assert arena.take(1) is None
    del piece
    assert arena.take(MIB)[0] == 7


def test_only_neighbouring_views_are_joined_without_a_copy():
    arena = buffers.Arena(MIB)
    part = arena.take(10)
    part[:] = b"0123456789"
    joined, copied = buffers.join([part[1:3], part[3:6]]), buffers.join([part[1:3], part[4:6], memoryview(b"x")])
    assert (joined, copied) == (b"12345", b"1245x") and joined.obj is part.obj
