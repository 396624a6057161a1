"""`python -m rangefetch.server` is a shard. Calls name its class, which therefore must not be in `__main__`."""

import ctypes
import signal

_PR_SET_PDEATHSIG = 1

# Slurm, systemd and a terminal signal every process. Only the coordinator acts on that.
for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
    signal.signal(number, lambda *_: None)
ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL))  # A frozen shard would not see its link close.

from rangefetch.server.shard import main  # noqa: E402  The imports take long, so those two come first.

main()
