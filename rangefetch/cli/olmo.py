"""`rangefetch run --olmo`: sending a trainer's reads through the daemon, and fetching them ahead."""

import contextlib
import http.client
import os
import threading
from collections.abc import Callable, Iterator

from rangefetch import urls
from rangefetch.client.channel import Channel
from rangefetch.client.client import Client
from rangefetch.client.jobs import run_plan
from rangefetch.corpus import Store, locations
from rangefetch.errors import Error
from rangefetch.formats.olmo.launch import Launch
from rangefetch.formats.olmo.plan import RunReads
from rangefetch.protocol import codes, header
from rangefetch.protocol.messages import JobInfo

_TRIAL_SECONDS = 5


def _by_origin(launch: Launch) -> dict[str, list[str]]:
    groups: dict[str, list[str]] = {}
    for url in launch.urls:
        groups.setdefault(urls.origin_of(url), []).append(url)
    return groups


def command(launch: Launch, socket: str, base: str, folder: str) -> list[str]:
    """Raises if the daemon refuses the data, because OLMo would fail without a word of why."""
    _, address, secret_step = urls.split(base)
    with contextlib.closing(Channel(socket)) as channel:
        for first, *_ in _by_origin(launch).values():
            with contextlib.closing(http.client.HTTPConnection(address)) as connection:
                connection.request(
                    "HEAD", secret_step + channel.route(first), headers={header.DEADLINE: str(_TRIAL_SECONDS)}
                )
                if (reply := connection.getresponse()).status in (401, 403):
                    raise codes.rebuild("Denied", codes.decode_text(reply.headers.get(header.MESSAGE, "")))
        return launch.command(folder, lambda url: base + channel.route(url))


def fetch_ahead(launch: Launch, socket: str, say: Callable[[str], None], ended: threading.Event) -> None:
    """Until the run has `ended`. A failure costs the run only speed."""

    def watch(updates: Iterator[JobInfo]) -> JobInfo:
        plan = next(updates)
        while not ended.wait(1.0) and (later := next(updates, None)):
            plan = later
        return plan

    try:
        steps = launch.steps(os.environ)
        with Store(lambda: Client(socket)) as store:
            reads = RunReads(launch.run, store, steps, onward=True)
            if any(map(locations.is_remote, launch.run.paths)):
                say(f"fetching this node's reads ahead, from step {steps.steps[0] if steps.steps else 1:,}")
                run_plan(store.client.control, launch.config_file, reads, watch)
    except (Error, MemoryError) as error:
        if not ended.is_set():
            say(f"reads go through the daemon, but are not fetched ahead: {error or 'there is too little memory'}")
