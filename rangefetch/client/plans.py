"""Packing reads into pieces for a job or a plan, and sending a plan's pieces as the daemon wants them."""

from __future__ import annotations

import logging
import operator
import threading
import time
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rangefetch import urls
from rangefetch.client.control import ControlClient, NoSuchJob
from rangefetch.errors import Invalid, printable
from rangefetch.protocol.messages import JobInfo
from rangefetch.protocol.pieces import MAX_READS, Columns, Piece
from rangefetch.ranges import MAX_OFFSET

if TYPE_CHECKING:
    from typing import Self

log = logging.getLogger("rangefetch")

Read = tuple[str, int, int]
Expected = tuple[Sequence[int], Sequence[tuple[str, str]]]
"""The sizes that an object may have, and the digests that it must have."""
END_OF_PIECE: Read = ("", -1, -1)
"""Among reads, this very object has `pack` hand over the piece that it has begun."""

_FIRST_READS = 1024
_MAX_NEW_URLS = 2048
_MAX_URL_TEXT = 1 << 20
_MAX_GATHERING = 0.2  # Seconds. A slow iterable's reads are sent without waiting for a full piece.
_POLL = 0.5


def pack(reads: Iterable[Read], expected: Mapping[str, Expected] | None = None) -> Iterator[Piece]:
    """The first piece is small, so that fetching starts early."""
    numbers: dict[str, int] = {}
    source, last, count = iter(reads), False, 0
    while not last:
        objects, offsets, lengths = array("q"), array("q"), array("q")
        new: list[str] = []
        most, text, until = MAX_READS if count else _FIRST_READS, 0, time.monotonic() + _MAX_GATHERING
        for read in source:
            if read is END_OF_PIECE:
                break
            try:
                url, offset, length = read
                if not (operator.index(offset) >= 0 <= operator.index(length) <= MAX_OFFSET - int(offset)):
                    raise ValueError
                if (number := numbers.get(url)) is None:
                    new.append(urls.normalize(url))
                    number = numbers[url] = len(numbers)
                    text += len(url)
            except Invalid:
                raise
            except (TypeError, ValueError, AttributeError):
                shown = printable(", ".join(map(_show, read[:4] if isinstance(read, tuple | list) else [read])))
                raise Invalid(f"({shown}) is not a read: (url, offset, length), with integers from 0") from None
            objects.append(number)
            offsets.append(offset)
            lengths.append(length)
            if len(objects) >= most or len(new) >= _MAX_NEW_URLS or text > _MAX_URL_TEXT or time.monotonic() > until:
                break
        else:
            last = True
        described = [(url, *expected[url]) for url in new if url in expected] if expected else []
        sizes = {url: list(allowed) for url, allowed, _ in described if allowed}
        digests = {url: list(listed) for url, _, listed in described if listed}
        yield Piece(count, new, Columns.of(objects, offsets, lengths), last, sizes, digests)
        count += 1


def _show(part: object) -> str:
    if isinstance(part, str):
        return urls.redact(part)
    return str(part) if isinstance(part, int | float) else type(part).__name__


class Plan:
    """A plan that the daemon follows. Dropping this handle does not end it; leaving its `with` block does."""

    def __init__(self, control: ControlClient, ranges: Iterable[Read], name: str = "") -> None:
        self._control = control
        self._pieces = pack(ranges)
        self._eager = self._stopped = False
        self._wake = threading.Event()
        self.error: Exception | None = None
        """What stopped the sending in the background, if anything did."""
        self._feeder: threading.Thread | None = None
        piece: Piece | None = next(self._pieces)
        self.id = control.create_job({"kind": "plan", "name": name})
        """As `rangefetch jobs` shows it."""
        try:
            while piece is not None and self._offer(piece):
                if piece.last or self._stopped:
                    return
                # A list may be changed by its owner, and costs nothing to go through, so it is sent now.
                piece = next(self._pieces) if isinstance(ranges, Sequence) else None
        except Exception:
            self.cancel()
            raise
        self._feeder = threading.Thread(target=self._feed, args=(piece,), name="rangefetch-plan", daemon=True)
        self._feeder.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.cancel()

    def wait(self) -> None:
        """Send all the rest now, so that this process may exit. Raises `error`, if there is one."""
        self._eager = True
        self._wake.set()
        if self._feeder is not None:
            self._feeder.join()
        if self.error is not None:
            raise self.error

    def cancel(self) -> None:
        """Stop fetching ahead. It does no harm if the plan has ended."""
        self._stopped = True
        self._wake.set()
        self._control.abandon(self.id)

    def _offer(self, piece: Piece) -> bool:
        return self._note(self._control.add_reads(self.id, piece))["accepted"]

    def _note(self, plan: JobInfo) -> JobInfo:
        self._wanted = plan["wants_more"]
        self._stopped |= plan["state"] != "running"
        return plan

    def _pause(self) -> None:
        self._wake.wait(_POLL)
        self._wake.clear()

    def _feed(self, piece: Piece | None) -> None:
        try:
            while not self._stopped:
                if piece is None and not (self._wanted or self._eager):
                    self._pause()
                    self._note(self._control.job(self.id))
                elif not self._offer(piece := piece or next(self._pieces)):
                    self._pause()
                elif piece.last:
                    return
                else:
                    piece = None
        except Exception as error:  # It may come from the iterable. Reads still work without a plan.
            self.error = error
            if not self._stopped:
                why = "the daemon no longer has it" if isinstance(error, NoSuchJob) else error
                log.warning("the rest of plan %s was not sent: %s", self.id, why)
        finally:
            self._pieces = iter(())
