"""Datasets whose items say where they come from."""

APART = 10**15


def labelled(sizes):
    """`divmod(item, APART)` is the dataset's number and the item's index."""
    return [range(number * APART, number * APART + size) for number, size in enumerate(sizes)]


def assert_read_in_laps(items, sizes):
    items = list(items)
    for number, size in enumerate(sizes):
        own = [item for item in items if item // APART == number]
        for lap in (own[start : start + size] for start in range(0, len(own), size)):
            assert len(set(lap)) == len(lap)
