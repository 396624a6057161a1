"""What the daemon keeps about the outside world between reads."""

import asyncio
import logging
from collections import OrderedDict
from dataclasses import dataclass, field

from rangefetch import urls
from rangefetch.origin.faults import Fault
from rangefetch.origin.gate import Gate
from rangefetch.origin.judge import Head
from rangefetch.origin.requests import Reply, Requests
from rangefetch.origin.targets import Place, Target
from rangefetch.stats import Stats

log = logging.getLogger(__name__)

_MAX_REMEMBERED = 4096
_PARKED_FOR = 10.0


@dataclass
class Rangeless:
    """An object whose origin ignores Range. Its transfers take turns, and each leaves its reply for the next."""

    turn: asyncio.Lock = field(default_factory=asyncio.Lock)
    _parked: tuple[Reply, Head, int] | None = None
    _timer: asyncio.TimerHandle | None = None

    def park(self, reply: Reply, head: Head, at: int) -> None:
        self.close()
        self._parked = reply, head, at
        self._timer = asyncio.get_running_loop().call_later(_PARKED_FOR, self.close)

    def take(self, start: int) -> tuple[Reply, Head, int] | None:
        """The parked reply and how far it has been read, unless that is past `start`."""
        if self._parked is None or self._parked[2] > start:
            return None
        parked, self._parked = self._parked, None
        return parked

    def close(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._parked is not None:
            self._parked[0].response.close()
        self._parked = self._timer = None


class Links:
    def __init__(self, requests: Requests, stats: Stats, concurrency: int) -> None:
        self.requests = requests
        self.stats = stats
        self.gates: dict[tuple[str, str | None], Gate] = {}
        self.rangeless: OrderedDict[str, Rangeless] = OrderedDict()
        self._concurrency = concurrency

    def gate(self, place: Place) -> Gate:
        key = (urls.origin_of(place.url), place.site.endpoint)
        gate = self.gates.get(key)
        if gate is None:
            if len(self.gates) >= _MAX_REMEMBERED:
                self.gates = {key: gate for key, gate in self.gates.items() if not gate.idle}
            gate = self.gates[key] = Gate(key[0], self._concurrency)
            self.stats.origin(gate.label)
        return gate

    def mark_rangeless(self, target: Target) -> None:
        if len(self.rangeless) >= _MAX_REMEMBERED:
            self.rangeless.popitem(last=False)
        self.rangeless.setdefault(target.key, Rangeless())

    def report(self, place: Place, fault: Fault) -> None:
        gate = self.gate(place)
        gate.failed(fault)
        url = urls.redact(place.url)
        self.stats.fail(gate.label, url, fault.reason, fault.detail)
        log.warning("%s: %s", url, fault.detail, extra={"event": "origin_failure", "reason": fault.reason})
