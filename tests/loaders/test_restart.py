"""Readers that never retry, through a reload and a graceful restart."""

import io
import itertools
import os
import random
import signal
import tarfile
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from rangefetch.urls import to_route
from tests.support.children import is_alive
from tests.support.waiting import wait_until

PAGE = 16384


def tar_of(samples):
    with tarfile.open(fileobj=(whole := io.BytesIO()), mode="w") as tar:
        for number, sample in enumerate(samples):
            (member := tarfile.TarInfo(f"{number:06}.bin")).size = len(sample)
            tar.addfile(member, io.BytesIO(sample))
    return whole.getvalue()


def test_rolling_the_token_and_then_restarting_fails_no_read(node, origin):
    import webdataset

    chance, done, counts = random.Random(0), threading.Event(), [0, 0]
    samples = [chance.randbytes(1 << 20) for _ in range(48)]
    origin.add("shard.tar", tar_of(samples))
    tokens = origin.add_virtual("tokens.npy", 1 << 36)
    (file := node.folder / "tokens").write_text("old\n")
    node.hold("--token-file", str(file))

    def read_without_retries(keeps_alive):
        with closing(node.connect()) as connection:
            for at in itertools.count(0, 3 * PAGE):
                if done.is_set():
                    return
                headers = {"Range": f"bytes={at}-{at + PAGE - 1}"} | ({} if keeps_alive else {"Connection": "close"})
                connection.request("GET", to_route(origin.url("tokens.npy")), headers=headers)
                assert connection.getresponse().read() == tokens[at : at + PAGE]
                counts[keeps_alive] += 1

    def reads_go_on():
        due = max(counts) + 20
        wait_until(lambda: min(counts) > due or any(reader.done() for reader in readers))

    stream = iter(webdataset.WebDataset(node.address(origin.url("shard.tar")), shardshuffle=False))
    with ThreadPoolExecutor() as threads:
        readers = [threads.submit(read_without_retries, keeps_alive) for keeps_alive in (False, True)]
        try:
            streamed = [next(stream)["bin"]]
            for text in ("new\nold\n", "new\n"):
                file.write_text(text)
                assert node.cli("reload").stdout == "Reloaded. Changed: tokens.\n"
                reads_go_on()
            os.kill(old := node.daemon_pid(), signal.SIGTERM)
            wait_until(lambda: node.daemon_pid() not in (old, None), "a new daemon")
            reads_go_on()
            assert is_alive(old)
            assert streamed + [sample["bin"] for sample in stream] == samples
        finally:
            done.set()
        for reader in readers:
            reader.result()
    statuses = [node.get("/-/status", {"Authorization": f"Bearer {token}"}).status for token in ("new", "old")]
    assert statuses == [200, 403]
