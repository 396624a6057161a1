"""What a reader gets through each cache when the origin or the cache's disk misbehaves.

Each fault has its own object, which is read during the fault and again after it. The worse outcome counts.
"""

import contextlib
import functools
import random
import time
from concurrent.futures import ThreadPoolExecutor

from benchmarks import peers, readers
from benchmarks.distant import MODIFIED, index_page
from benchmarks.peers import FSSPEC, OURS
from benchmarks.shards import Failed, KiB, MiB
from tests.support import damage, faults
from tests.support.content import Virtual
from tests.support.origin import Origin
from tests.support.waiting import wait_until

OUTCOMES = SURVIVED, ERROR, WRONG = "survived", "error", "wrong bytes"
"""From best to worst."""

_START, _LENGTH = MiB, 64 * KiB
_SIZE, _LARGE = 3 * MiB, 48 * MiB
_TIMEOUT = 10
_PEER_TIMEOUT = 2  # Their defaults, a minute or more, would outlast the reader.


def _outage(seconds):
    began = functools.cache(time.monotonic)
    return faults.when(lambda _: time.monotonic() - began() < seconds, faults.status(503))


def _origin_faults():
    twice = functools.partial(faults.first, 2)
    return {
        "Connection closed inside the body": twice(faults.cut()),
        "Connection reset inside the body": twice(faults.cut(then="reset")),
        "Short body with a Content-Length to match": twice(faults.short_body()),
        "Short body with no Content-Length": twice(faults.cut_without_length()),
        "An HTML page with status 200": twice(faults.html_page()),
        "An HTML page with status 502": twice(faults.html_page(502)),
        "Range ignored": twice(faults.ignore_range()),
        "Another range than was asked": twice(faults.shifted_range()),
        "Connection closed with no reply": twice(faults.hang_up()),
        "503 for three seconds": _outage(3),
        "Silence before the headers": faults.first(1, faults.stall()),
        "Silence inside the body": faults.first(1, faults.cut(then="stall")),
    }


def _truncate(path, offset):
    with path.open("r+b") as file:
        file.truncate(offset)


_DISK_FAULTS = {"A bit flips in the cache": damage.flip, "A cache file is cut short": _truncate}
_REPLACED = "The object is replaced while partly cached"


class _Stage:
    """One cache before an origin of its own."""

    def __init__(self, origin, contents):
        self.origin, self.faults, self.modified = origin, _origin_faults(), {}
        self.keys = {title: f"object-{number}.bin" for number, title in enumerate(contents)}
        self.titles = {key: title for title, key in self.keys.items()}
        origin.objects = {self.keys[title]: content for title, content in contents.items()}
        origin.objects[""] = index_page(self.titles)
        origin.fault = self.spoil
        self.peer = self.is_library = None

    def spoil(self, request, reply):
        reply.headers["Last-Modified"] = self.modified.get(request.key, MODIFIED)
        if not request.key:
            reply.headers["Content-Type"] = "text/html"
        elif request.method == "GET" and (fault := self.faults.get(self.titles.get(request.key))):
            return fault(request, reply)

    def outcome(self, title, right, start=_START, length=_LENGTH):
        """One read, on a new connection or file. `right` holds the contents that it may come from."""
        url = self.peer.urls[list(self.keys).index(title)]
        try:
            if self.is_library:
                with self.peer.open_stream(url) as file:
                    file.seek(start)
                    got = file.read(length)
            else:
                got = readers.keep_alive([url], _TIMEOUT)(0, start, length)
        except Exception:  # Any exception tells the reader that it has no data.
            return ERROR
        return SURVIVED if any(got == content[start : start + length] for content in right) else WRONG

    def play(self, title):
        key = self.keys[title]
        right = [self.origin.objects[key]]
        first = self.outcome(title, right)
        if self.faults.pop(title, None):
            return max(first, self.outcome(title, right), key=OUTCOMES.index)
        if first != SURVIVED:
            raise Failed(f"a read with no fault ended in: {first}")
        if title == _REPLACED:
            right.append(self.origin.add_virtual(key, _LARGE, version=1))
            self.modified[key] = "Thu, 02 Jan 2025 00:00:00 GMT"
            return self.outcome(title, right, 0, _LARGE - 1)
        needle = right[0][_START + 100 : _START + 132]
        _DISK_FAULTS[title](*wait_until(lambda: self.find(needle), "the cache to write", _TIMEOUT, 0.2))
        return self.outcome(title, right)

    def find(self, needle):
        for path in self.peer.folder.rglob("*"):
            with contextlib.suppress(OSError), path.open("rb") as file:
                if (offset := file.read(2 * _SIZE).find(needle)) >= 0:
                    return path, offset


def _compare(name, contents):
    options = {} if name == OURS else {"timeout": _PEER_TIMEOUT}
    if name == FSSPEC:
        options["block_size"] = MiB
    with Origin() as origin:
        stage = _Stage(origin, contents)
        with peers.CACHES[name](origin.base, list(stage.titles), **options) as stage.peer:
            stage.is_library = name == FSSPEC
            with ThreadPoolExecutor(len(contents)) as pool:
                return dict(zip(contents, pool.map(stage.play, contents), strict=True))


def measure(_scale):
    """The outcome of each fault, by cache."""
    contents = {title: random.Random(title).randbytes(_SIZE) for title in [*_origin_faults(), *_DISK_FAULTS]}
    contents[_REPLACED] = Virtual("replaced", _LARGE)
    with ThreadPoolExecutor(len(peers.CACHES)) as pool:
        outcomes = pool.map(lambda name: _compare(name, contents), peers.CACHES)
        return dict(zip(peers.CACHES, outcomes, strict=True))
