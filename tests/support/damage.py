"""Ways to damage a segment file: a 4 KiB header, a 32 KiB table of sums, then 16 KiB pages."""

import os

from rangefetch.ranges import PAGE

HEADER = 4096
TABLE = 32 * 1024
SUM = 8


def page_at(number):
    return HEADER + TABLE + number * PAGE


def read(path, offset, length):
    with open(path, "rb") as file:
        return os.pread(file.fileno(), length, offset)


def overwrite(path, offset, data):
    with open(path, "r+b") as file:
        os.pwrite(file.fileno(), data, offset)


def flip(path, offset):
    overwrite(path, offset, bytes(byte ^ 0x10 for byte in read(path, offset, 1)))


def swap_pages(path, one, other):
    """Both stay valid pages with their own sums, but in the wrong place."""
    for first, second, length in (
        (page_at(one), page_at(other), PAGE),
        (HEADER + one * SUM, HEADER + other * SUM, SUM),
    ):
        at_first, at_second = read(path, first, length), read(path, second, length)
        overwrite(path, first, at_second)
        overwrite(path, second, at_first)


def at_random(path, chance):
    """One kind of damage, chosen by `chance`. The daemon may be using or removing the file meanwhile."""
    try:
        size = path.stat().st_size
        offset = chance.randrange(size or 1)
        chance.choice(
            [
                lambda: flip(path, offset),
                lambda: flip(path, HEADER + chance.randrange(64 * SUM)),
                lambda: flip(path, chance.randrange(64)),
                lambda: overwrite(path, offset, chance.randbytes(min(3 * PAGE, size - offset))),
                lambda: overwrite(path, offset, bytes(min(3 * PAGE, size - offset))),
                lambda: swap_pages(path, chance.randrange(8), chance.randrange(8)),
                lambda: os.truncate(path, offset),
                path.unlink,
            ]
        )()
    except FileNotFoundError:
        pass
