"""Jobs and plans on a node of the `world` fixture."""

from tests.faults.shards import assert_same
from tests.simulation.loop import until


async def ended(entry):
    """The report of a job or plan that has ended."""
    await until(lambda: not entry.live)
    failures = entry.progress.failures if entry.describe()["kind"] == "job" else {}
    return entry.describe() | {"errors": [why for _, why in sorted(failures.items())]}


async def prefetch(node, reads, **order):
    return await ended(await node.submit(reads, **order))


async def assert_served(node, files):
    """`files` has contents by URL."""
    for url, content in files.items():
        assert (await node.open(url)).record.size == len(content)
        assert_same(await node.fetch(url, 0, len(content)), content[:])


def pins(node):
    return {name: len(pin.keys) for name, pin in node.core.jobs.pins._pins.items()}
