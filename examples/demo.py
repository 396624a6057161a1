"""One shard, one flaky origin and one naive loader: directly, through rangefetch, and with a damaged cache.

    python examples/demo.py

Everything runs on loopback and in a temporary folder.
"""

import contextlib
import http.client
import os
import random
import re
import subprocess
import sys
import tempfile
import threading
import time
import urllib.error
import urllib.request
from collections import Counter
from pathlib import Path

from flaky_origin import SHARD, FlakyOrigin

import rangefetch

SAMPLE = 16384
OFFSETS = random.Random(1).sample(range(0, len(SHARD), SAMPLE), len(SHARD) // SAMPLE)

_direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def read_sample(url, offset):
    """What many loaders do: one request, and a look at the length of whatever came."""
    request = urllib.request.Request(url, headers={"Range": f"bytes={offset}-{offset + SAMPLE - 1}"})
    try:
        with _direct.open(request, timeout=60) as response:
            data = response.read()
    except urllib.error.HTTPError as error:
        data = error.read()
    except http.client.IncompleteRead as error:
        data = error.partial
    if len(data) != SAMPLE:
        raise ValueError(f"expected {SAMPLE} bytes, got {len(data)}")
    return data


def epoch(origin, read):
    """Read every sample in shuffled order, and say how it went. Returns whether every byte was right."""
    before = len(origin.replies)
    for count, offset in enumerate(OFFSETS):
        try:
            if read(offset) != SHARD[offset : offset + SAMPLE]:
                raise ValueError("wrong bytes")
        except (OSError, ValueError) as error:
            print(f"   Crashed at sample {count + 1} of {len(OFFSETS)}: {type(error).__name__}: {error}")
            return False
    replies = origin.replies[before:]
    faults = ", ".join(f"{count} x {fault}" for fault, count in Counter(filter(None, replies)).most_common())
    print(f"   All {len(OFFSETS)} samples are exact. Requests to the origin: {len(replies)}.")
    if faults:
        print(f"   Faults absorbed: {faults}.")
    return True


@contextlib.contextmanager
def running_daemon(folder):
    """Yields the daemon's TCP address."""
    log = folder / "log"
    flags = ["--socket", folder / "socket", "--cache-dir", folder / "cache", "--min-free", "0"]
    command = [sys.executable, "-m", "rangefetch", "serve", "--listen", "127.0.0.1:0", *flags]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("RANGEFETCH_")}
    environment["no_proxy"] = "127.0.0.1"
    with log.open("wb") as output:
        process = subprocess.Popen(command, env=environment, stdout=output, stderr=output)
    try:
        deadline = time.monotonic() + 60
        while not (address := re.search(r"http://127\.0\.0\.1:\d+(?=\D)", log.read_text())):
            if process.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The daemon did not start:\n{log.read_text()}")
            time.sleep(0.05)
        yield address[0]
    finally:
        process.terminate()
        process.wait()


def damage(cache):
    [path] = cache.rglob("*.seg")
    size = path.stat().st_size
    with path.open("r+b") as file:
        for offset in (size // 5, size // 3, size // 2):
            [byte] = os.pread(file.fileno(), 1, offset)
            os.pwrite(file.fileno(), bytes([byte ^ 1]), offset)
        file.truncate(size - 5 * SAMPLE)


def main():
    origin = FlakyOrigin(("127.0.0.1", 0))
    threading.Thread(target=origin.serve_forever, daemon=True).start()
    print(f"{origin.url} is an 8 MiB shard. {origin.share:.0%} of its server's replies are faulty.")

    print("\n1. The loader reads it directly.")
    survived = epoch(origin, lambda offset: read_sample(origin.url, offset))

    # Under /tmp, because a socket's path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as folder, running_daemon(Path(folder)) as daemon:
        address = f"{daemon}/{origin.url.replace('://', '/')}"
        print(f"\n2. The same loader, with the address changed to {address}")
        results = [epoch(origin, lambda offset: read_sample(address, offset))]

        print("\n3. Three bits flip in the cache, and its file loses its last 80 KiB.")
        damage(Path(folder, "cache"))
        results.append(epoch(origin, lambda offset: read_sample(address, offset)))
        with _direct.open(f"{daemon}/metrics") as response:
            print("  ", re.search(r"(?m)^rangefetch_cache_corruptions_total .*", response.read().decode())[0])

        print("\n4. The cache has healed: rangefetch.Client reads it while the origin fails every request.")
        origin.share = 1
        with rangefetch.Client(f"{folder}/socket") as client:
            results.append(epoch(origin, lambda offset: client.read(origin.url, offset, SAMPLE)))
    origin.shutdown()
    return 0 if all(results) and not survived else 1


if __name__ == "__main__":
    sys.exit(main())
