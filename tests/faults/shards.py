"""An object at a test origin that knows what every read of it must return."""

import itertools
from concurrent.futures import ThreadPoolExecutor

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.support.origin import Origin
from tests.support.waiting import wait_until

KIB, MIB, GIB = 2**10, 2**20, 2**30

_numbers = itertools.count()


def assert_same(got, expected):
    """Quicker and shorter than pytest's comparison of megabytes."""
    if got != expected:
        at = next((n for n, pair in enumerate(zip(got, expected, strict=False)) if len(set(pair)) > 1), len(got))
        pytest.fail(f"wrong bytes: {len(got)} for {len(expected)}, differing from {at}: {got[at : at + 40]!r}")


class Shard:
    """Its default key is unique, since tests share daemons and ports recur."""

    def __init__(self, origin, size=64 * PAGE + 123, key=None):
        self.origin, self.size = origin, size
        self.key = key or f"{'bucket' if origin.s3 else 'corpus'}/part-{next(_numbers):05}.bin"
        self.url = f"s3://{self.key}" if origin.s3 else origin.url(self.key)
        self.content = origin.add_virtual(self.key, size)

    def replace(self, size=None):
        """Publish other bytes under the same key."""
        self.size = self.size if size is None else size
        self.content = self.origin.add_virtual(self.key, self.size, self.content.version + 1)

    def read(self, client, offset=5 * PAGE, length=PAGE):
        assert_same(client.read(self.url, offset, length), self.content[offset : offset + length])

    def read_all(self, client):
        self.read(client, 0, self.size)

    def request(self, daemon, offset=5 * PAGE, length=PAGE, headers=None, **options):
        return daemon.get(self.url, {"Range": f"bytes={offset}-{offset + length - 1}"} | (headers or {}), **options)

    def get(self, daemon, offset=5 * PAGE, length=PAGE, **options):
        """A read over plain HTTP, which the daemon itself must serve."""
        response = self.request(daemon, offset, length, **options)
        assert response.status == 206, response.body
        assert response.headers["Content-Range"] == f"bytes {offset}-{offset + length - 1}/{self.size}"
        assert_same(response.body, self.content[offset : offset + length])
        return response

    def fails(self, client, kind=rangefetch.Unavailable, offset=5 * PAGE, length=PAGE):
        """The message of the error that the read must raise."""
        with pytest.raises(kind) as caught:
            client.read(self.url, offset, length)
        return str(caught.value)

    def succeeds(self, client, offset=5 * PAGE, length=PAGE):
        """Whether the read got through. Wrong bytes still fail the test."""
        try:
            self.read(client, offset, length)
        except rangefetch.Unavailable:
            return False
        return True

    def is_hit(self, daemon, offset=0, length=None):
        """Whether a read needed no request to the origin, and no bytes that one had left in memory."""

        def fetched():
            return len(self.origin.requests), daemon.status()["served_bytes"]["origin"]

        before = fetched()
        self.get(daemon, offset, length or self.size - offset, over="socket")
        return fetched() == before

    def cache(self, daemon, offset=0, length=None):
        """Read until the bytes are on disk. Returns the segment files that this added."""
        before = set(daemon.segments())
        wait_until(lambda: self.is_hit(daemon, offset, length), "the bytes to be cached")
        wait_until(lambda: daemon.status()["load"]["bytes_in_flight"] == 0, "writes to finish")
        return sorted(set(daemon.segments()) - before)

    def heals(self, daemon):
        """With the fault gone, a new reader gets the true size and every true byte: nothing bad stayed."""
        self.origin.fault = None
        self.origin.start()
        with rangefetch.Client(daemon.socket) as client:
            # A daemon with a short deadline can give up once more while its back-off runs out.
            wait_until(lambda: self.succeeds(client, 0, min(self.size, 2 * MIB)), "reads to resume")
            assert client.size(self.url) == self.size


def scattered(count):
    """Offsets that are neither adjacent nor ascending, so that each is one request."""
    return [page * 4 * PAGE for page in reversed(range(count))]


def corpus(origin, name, count, size):
    return [Shard(origin, size, f"{name}/part-{number:03}.bin") for number in range(count)]


def in_parallel(work, items, threads=None):
    items = list(items)
    with ThreadPoolExecutor(threads or len(items)) as pool:
        return list(pool.map(work, items))


def side_by_side(check, variants, **origin_options):
    """`check(origin, variant)` for each named variant, all at once, because they mostly wait on timers."""

    def run(name):
        try:
            with Origin(**origin_options) as origin:
                check(origin, variants[name])
        except (Exception, pytest.fail.Exception) as failure:
            failure.add_note(f"in the variant '{name}'")
            return failure

    if failures := [failure for failure in in_parallel(run, variants) if failure]:
        raise BaseExceptionGroup(f"{len(failures)} of {len(variants)} variants failed", failures)


def each(name, variants):
    """Parametrize over a table of named variants."""
    return pytest.mark.parametrize(name, variants.values(), ids=variants)


ODD_KEYS = (
    *("a+b", "a b", "a%20b", "a%2Fb", "100%", "k=v", "a&b", "a#b", "a?b", "a", "~a'(b)*;@,:", "a\\b", "end "),
    *(
        "caf\u00e9",
        "cafe\u0301",
        "\u65e5\u672c\u8a9e/\U0001f600",
        "<a>&amp;",
        "a/b",
        "a//b",
        "a/./b",
        "a/../b",
    ),
)
