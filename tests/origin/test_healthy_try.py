"""A try at a known version, from a replica that answers by itself."""

import asyncio
import os
import sys
from pathlib import Path

import pytest

import rangefetch
from rangefetch.clock import Clock
from rangefetch.origin.backend import Demand, Request, receive_all
from rangefetch.origin.http.backend import BackendSetup, HttpBackend
from rangefetch.origin.http.client import HttpClient
from rangefetch.origin.http.dialer import Dialer
from rangefetch.origin.stores.s3 import S3Backend
from rangefetch.origin.target import Replica
from rangefetch.origin.version import Version
from rangefetch.sources import Site
from tests.support import s3

PACKAGE = f"{Path(rangefetch.__file__).parent}/"
SHORT_PATH = {"ranges.py", *(f"origin/http/{name}.py" for name in ("backend", "client", "connection", "responses"))}


class Network(HttpClient):
    async def get(self, outgoing, *, fresh=False, expected=0):
        return await super().get(outgoing, fresh=fresh)


@pytest.mark.parametrize("kind", [HttpBackend, S3Backend])
def test_it_runs_few_files_and_repeats_its_validator(start_origin, monkeypatch, kind):
    origin, files = start_origin(s3=kind is S3Backend), set()
    origin.add("bucket/key", b"0123456789")
    for name, value in s3.environment(origin.base).items():
        monkeypatch.setenv(name, value)
    replica = Replica("s3://bucket/key" if kind is S3Backend else origin.url("bucket/key"), Site())

    async def read_twice():
        backend = kind(BackendSetup(network := Network(Dialer(None)), Clock(), os.environ, "me"))
        first = await backend.read(Request(replica, Demand(), (0, 2)))
        assert await receive_all(first.body, 2) == b"01"
        request = Request(replica, Demand(), (4, 7), Version(10))
        sys.setprofile(lambda frame, *_: files.add(frame.f_code.co_filename))
        try:
            second = await backend.read(request)
            assert await second.body.receive() == b"456"
        finally:
            sys.setprofile(None)
        assert second.head.validator is first.head.validator
        await backend.close()
        network.close()

    asyncio.run(read_twice())
    ours = {name.removeprefix(PACKAGE) for name in files if name.startswith(PACKAGE)}
    assert {name for name in ours if not name.startswith("origin/stores/")} == SHORT_PATH
