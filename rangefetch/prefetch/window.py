"""The part of a plan around its reader. No I/O.

Steps enter at the front, in the plan's order. A read is matched to the earliest step that still wants its
bytes, which moves the reader's place up to there. Steps leave only once they are well behind that place,
because other workers may be slower, and because a client reports only some of the reads that it makes itself.

Distances are measured in the cache space that steps take.
"""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice

from rangefetch.ranges import PAGE, merge

STEP = 1024 * 1024
"""The longest step. No step crosses a multiple of it."""

_FILE_COST = 12 * 1024  # A lone page in a segment also takes a header, a page of the table and a name.
_MOST_MATCHED = 4 * STEP  # The rest of a longer read is still to be sent when it is heard of.
_CANDIDATES = 64


@dataclass(eq=False, slots=True)
class Step:
    position: int
    """The number of its first read in the plan."""
    number: int
    key: str
    start: int
    end: int
    unread: int = 0
    """Where the reader has got to within it."""
    mark: int = 0
    """The distance from the plan's start to its end."""

    @property
    def pages(self) -> range:
        return range(self.start // PAGE, -(-self.end // PAGE))


class Window:
    def __init__(self) -> None:
        self.reach = 0
        """How far ahead of the reader it extends. It extends half as far behind."""
        self.position = 0
        """The number of the read that the reader has reached."""
        self._steps: deque[Step] = deque()
        self._by_page: dict[tuple[str, int], list[Step]] = {}
        self._front = self._place = self._previous = 0

    @property
    def has_room(self) -> bool:
        return self._front - self._place < max(self.reach, 1)

    @property
    def at_end(self) -> bool:
        """Whether the reader has reached the newest step."""
        return self._place >= self._front

    @property
    def all_read(self) -> bool:
        return all(step.unread >= step.end for step in reversed(self._steps))

    def add(self, step: Step) -> None:
        step.unread = step.start
        step.mark = self._front = self._front + len(step.pages) * PAGE + _FILE_COST
        self._steps.append(step)
        for page in step.pages:
            self._by_page.setdefault((step.key, page), []).append(step)

    def wants(self, step: Step) -> bool:
        return step.unread < step.end and step.mark > self._place - self.reach // 2

    def covers(self, key: str, start: int, end: int) -> bool:
        return any((key, page) in self._by_page for page in range(start // PAGE, -(-end // PAGE)))

    def note(self, key: str, start: int, end: int) -> bool:
        """Take in a read. False if it has no page in the window."""
        end, known = min(end, start + _MOST_MATCHED), False
        while start < end:
            steps = self._by_page.get((key, start // PAGE), ())
            known |= bool(steps)
            stop = start - start % PAGE + PAGE
            for step in islice(steps, _CANDIDATES):
                if max(step.unread, start) < min(step.end, end):
                    step.unread = min(step.end, end)
                    stop = step.unread
                    self._reached(step)
                    break
            start = stop
        return known

    def _reached(self, step: Step) -> None:
        # One read far ahead may be somebody else's, so it moves the place only a little.
        before = step.mark - len(step.pages) * PAGE - _FILE_COST
        limit = max(self._place, self._previous) + self.reach // 4
        if before <= limit:
            self.position = max(self.position, step.position)
        self._place = max(self._place, step.mark if before <= limit else limit)
        self._previous = step.mark

    def retire(self, *, everything: bool = False) -> Iterator[tuple[str, int, int]]:
        """Drop the steps left behind, and yield the (key, start, end) of pages that no other step has."""
        if everything:
            self._place = self._previous = self._front
        while self._steps and (everything or self._steps[0].mark <= self._place - self.reach // 2):
            step, free = self._steps.popleft(), []
            step.unread = step.end
            for page in step.pages:
                steps = self._by_page[step.key, page]
                del steps[0]
                if not steps:
                    del self._by_page[step.key, page]
                    free.append((page * PAGE, page * PAGE + PAGE))
            for start, end in merge(free):
                yield step.key, start, end
