"""An event loop whose time jumps to the next timer whenever nothing is ready."""

import asyncio
import selectors

from rangefetch.clock import Clock, without_pauses

_EPOCH = 1_800_000_000.0


class _JumpingSelector(selectors.SelectSelector):
    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "every task waits, and no timer is set"
        self.now += max(timeout, 1e-6)  # Each turn takes time, so that a loop that polls the clock ends.
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._jumping = _JumpingSelector()
        super().__init__(self._jumping)
        self.skew = 0.0
        """How far off the wall clock is."""
        self.clock = without_pauses(Clock(self.time, lambda: _EPOCH + self.skew + self.time(), self.time), self)

    def pause(self, seconds):
        """Let time pass in which nothing runs."""
        self._jumping.now += seconds

    def monotonic(self):
        """So that the loop can stand in for the module `time`."""
        return self._jumping.now

    def time(self):
        self._jumping.now += 1e-9  # As with a real clock, no two readings are equal.
        return self._jumping.now

    def run_in_executor(self, executor, function, *arguments):
        future = self.create_future()
        try:
            future.set_result(function(*arguments))
        except Exception as error:
            future.set_exception(error)
        return future


def now():
    return asyncio.get_running_loop().time()


async def until(condition, timeout=600.0):
    async with asyncio.timeout(timeout):
        while not condition():
            await asyncio.sleep(0.01)
