import subprocess
import sys

import pytest

FILL_WITH_THREADS = """
import os, resource, sys, threading
from rangefetch import address_space, memory

if sys.argv[1] == "small":
    memory.make_threads_small()
used = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (used + (int(sys.argv[2]) << 20),) * 2)
count = 0
while count < 1000 and address_space.try_thread(threading.Event().wait):
    count += 1
buffers = [bytearray(1 << 20) for _ in range(count + 2)]
print(count, flush=True)
os._exit(0)
"""


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux limits the address space")
@pytest.mark.parametrize("stacks", ["small", "default"])
@pytest.mark.parametrize("room", [8, 33, 60])
def test_threads_stop_coming_while_each_still_has_room_for_a_read(stacks, room):
    command = [sys.executable, "-c", FILL_WITH_THREADS, stacks, str(room)]
    count = int(subprocess.check_output(command, timeout=60))
    assert count < 1000 and (count > 0) == (room > 8)
