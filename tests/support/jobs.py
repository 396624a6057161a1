"""Prefetch jobs without the cost of starting the command."""

from contextlib import closing
from pathlib import Path

from rangefetch.client.channel import Channel
from rangefetch.client.plans import pack
from rangefetch.protocol.pieces import WHOLE
from tests.support.waiting import wait_until

MiB = 1 << 20


def shards(origin, count, size, stem="part"):
    """Contents by URL."""
    return {origin.url(f"{stem}-{n}"): origin.add_virtual(f"{stem}-{n}", size) for n in range(count)}


def whole(urls):
    return [(url, 0, WHOLE) for url in urls]


def call(daemon, method, path, body=None):
    """A control request with any body, well-formed or not."""
    with closing(Channel(daemon.socket)) as channel:
        return channel.call(method, path, body)


def submit(daemon, reads, **order):
    with daemon.client() as client:
        id = client.control.create_job({"kind": "job", **order})
        for piece in pack(reads):
            client.control.add_reads(id, piece)
    return id


def ended(daemon, id):
    return wait_until(lambda: (job := call(daemon, "GET", f"/-/jobs/{id}"))["state"] != "running" and job)


def prefetch(daemon, reads, **order):
    return ended(daemon, submit(daemon, reads, **order))


def peak_memory(daemon):
    """In bytes. Linux only."""
    return int(Path(f"/proc/{daemon.pid}/status").read_text().split("VmHWM:")[1].split()[0]) * 1024
