"""The real ledger and policy over a model of the disk, so that a cache of terabytes takes seconds."""

import hashlib
import random

from rangefetch.cache.holds import page_set
from rangefetch.cache.ledger import Ledger
from rangefetch.cache.policy import Claim, Policy
from rangefetch.cache.record import Record
from rangefetch.ranges import PAGE, SEGMENT

_FETCH = 8 * 2**20


def _hash(text):
    return hashlib.sha1(str(text).encode()).hexdigest()


def _word(number):
    return "".join(chr(ord("g") + int(digit, 16)) for digit in _hash(number)[:10])


LAYOUTS = {
    "one folder": lambda n: f"corpus/shard-{n:06}.tar",
    "a folder for each shard": lambda n: f"corpus/shard-{n:06}/data.tar",
    "hashed names": lambda n: f"{_hash(n)[:2]}/{_hash(n)}",
    "names with nothing in common": lambda n: f"{_word(n)}/{_word(-n - 1)}.tar",
    "two corpora mixed": lambda n: f"books/part-{n:06}.npy" if n % 5 == 0 else f"web/text-{n:06}.tar",
}


def shards(count, size, name):
    urls = [f"https://example.org/{name(number)}" for number in range(count)]
    return [Record(_hash(url), size, url, "") for url in urls]


class ModelCache:
    """It takes the steps that `Space` takes. Time passes at a GiB a second."""

    def __init__(self, capacity):
        self.capacity = capacity
        self.read_bytes = self.hit_bytes = self.written_bytes = 0
        self.ledger = Ledger(self._now)
        self.policy = Policy(self.ledger, lambda: capacity, self._now)
        self._pages, self._records = {}, {}

    def _now(self):
        return self.read_bytes / 2**30

    def _set(self, record, number, pages):
        self._pages[record.version_id, number], self._records[record.version_id] = pages, record
        self.ledger.resize(record, number, pages.bit_count() * PAGE)

    def offer(self, record, start, end, claim=Claim.READ):
        ledger, number = self.ledger, start // SEGMENT
        if claim is Claim.READ and ledger.allocated + end - start > self.capacity:
            claim = self.policy.admit(record, start, end)
        while claim and (excess := ledger.allocated + end - start - self.capacity) > 0:
            if (victim := self.policy.victim(excess, ledger.segment(record, number), claim)) is None:
                return
            self._evict(victim)
        if claim:
            self._set(record, number, self._pages.get((record.version_id, number), 0) | page_set([(start, end)]))
            self.policy.wrote(record, start, end, claim)
            self.written_bytes += end - start

    def _evict(self, victim):
        number = victim.start // SEGMENT
        pages = self._pages[victim.version_id, number]
        gone = pages & page_set([(victim.start, victim.end)])
        while gone.bit_count() * PAGE > victim.most + PAGE:
            gone &= gone - 1
        self._set(self._records[victim.version_id], number, pages & ~gone)

    def read(self, record, start, end):
        """Whole pages."""
        for at in range(start, end, _FETCH):
            stop = min(at + _FETCH, end)
            wanted = page_set([(at, stop)])
            found = self._pages.get((record.version_id, at // SEGMENT), 0) & wanted
            if found != wanted:
                self.offer(record, at, stop)
            self.hit_bytes += found.bit_count() * PAGE
            self.read_bytes += stop - at
            self.policy.touch(self.ledger.segment(record, at // SEGMENT), record.size, stop - at)

    def epoch(self, records, length, seed):
        """Read everything once in a new order, and return the share of hits."""
        each, read, hit = records[0].size // length, self.read_bytes, self.hit_bytes
        order = list(range(len(records) * each))
        random.Random(seed).shuffle(order)
        for number in order:
            start = number % each * length
            self.read(records[number // each], start, start + length)
        return (self.hit_bytes - hit) / (self.read_bytes - read)
