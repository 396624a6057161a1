"""On a shared daemon, a pin or a job is its owner's. The daemon's user is root here."""

import json
import os
from contextlib import closing
from dataclasses import replace
from functools import partial

import pytest

from rangefetch.client.plans import pack
from rangefetch.server.owners import User
from rangefetch.stats import Caller
from rangefetch.urls import to_route
from tests.support import faults
from tests.support.jobs import MiB, call, ended, shards, whole
from tests.support.users import STRANGER, connect_as, exchange
from tests.support.waiting import wait_until


def call_as(uid, daemon, method, route, body=None):
    with closing(connect_as(uid, daemon.port)) as connection:
        return exchange(connection, route, {"Authorization": "Bearer sesame"}, method, json.dumps(body or {}))


def add_reads(user, id, urls, digests=None):
    (piece,) = pack(whole(urls))
    return user("POST", f"/-/jobs/{id}/reads", replace(piece, digests=digests or {}).to_json())


def submit(user, urls, digests=None, **order):
    id = user("POST", "/-/jobs", {"kind": "job", **order}).json()["id"]
    assert add_reads(user, id, urls, digests).status == 200
    return id


@pytest.fixture(params=[1, 2], ids=["one worker", "two workers"])
def shared(start_daemon, request):
    return start_daemon("--workers", request.param, env={"RANGEFETCH_TOKEN": "sesame"})


@pytest.fixture
def owner(shared):
    return partial(call_as, STRANGER, shared)


@pytest.fixture
def other(shared):
    return partial(call_as, STRANGER + 1, shared)


def test_another_user_can_neither_end_nor_change_nor_empty_a_pin(shared, owner, other, origin):
    urls = list(shards(origin, 2, MiB))
    assert ended(shared, submit(owner, urls, pin="run"))["pinned"]
    shared.restart()
    before, requests = call(shared, "GET", "/-/jobs")["pins"], len(origin.requests)

    for route, body in (
        ("/-/unpin", {"name": "run"}),
        ("/-/jobs", {"kind": "job", "pin": "run", "pin_seconds": 1}),
        ("/-/discard", {"urls": urls, "pin": "run"}),
    ):
        refused = other("POST", route, body)
        assert refused.status == 403 and f"the pin 'run' belongs to uid {STRANGER}".encode() in refused.body
    assert shared.metric("rangefetch_refusals_total", rule="owner") == 3
    assert other("POST", "/-/discard", {"urls": urls}).status == 200
    assert other("POST", "/-/cache-rm", {"prefixes": []}).json()["removed"] == 0

    assert call(shared, "GET", "/-/jobs")["pins"] == before
    assert [shared.get(url).status for url in urls] == [200, 200] and len(origin.requests) == requests
    assert owner("POST", "/-/unpin", {"name": "run"}).status == 200
    assert ended(shared, submit(other, urls, pin="run"))["pinned"]
    assert call(shared, "POST", "/-/unpin", {"name": "run"})["owner"] == f"uid {STRANGER + 1}"


def test_another_user_can_neither_end_nor_change_nor_empty_a_running_job(shared, owner, other, origin):
    (cached,), slow = shards(origin, 1, MiB), origin.url("slow")
    origin.add_virtual("slow", 8 * MiB)
    origin.fault = faults.on_path("slow", faults.when(lambda request: request.span(8 * MiB)[0] > 0, faults.stall()))

    def fetched_since(number):
        spans = (one.span(MiB) for one in origin.requests[number:] if "slow" not in one.key)
        return sum(end - start for start, end in spans)

    id = submit(owner, [cached, slow], pin="run")
    wait_until(lambda: call(shared, "GET", f"/-/jobs/{id}")["done_bytes"] >= MiB)

    assert other("DELETE", f"/-/jobs/{id}").status == add_reads(other, id, [cached]).status == 403
    assert other("POST", "/-/jobs", {"kind": "job", "pin": "run"}).status == 403
    requests, wrong = len(origin.requests), [("sha256", "0" * 64)]
    version = shared.get(cached).headers["ETag"].strip('"')
    assert other("POST", "/-/discard", {"urls": [cached]}).status == 200
    assert b"sha256" in other("POST", "/-/verify", {"route": to_route(cached), "etag": version, "listed": wrong}).body
    assert "sha256" in ended(shared, submit(other, [cached], {cached: wrong}))["errors"][0]
    assert shared.get(cached).status == 200 and fetched_since(requests) < MiB
    assert other("GET", f"/-/jobs/{id}").json()["state"] == "running"
    owner("POST", "/-/discard", {"urls": [cached]})
    assert shared.get(cached).status == 200 and fetched_since(requests) >= MiB
    assert owner("DELETE", f"/-/jobs/{id}").json()["state"] == "cancelled"


def test_one_users_many_plans_push_out_only_that_users_own(shared, owner, other):
    id = owner("POST", "/-/jobs", {"kind": "plan"}).json()["id"]
    second = other("POST", "/-/jobs", {"kind": "plan"}).json()["id"]
    with shared.client() as client:
        own = [client.control.create_job({"kind": "plan"}) for _ in range(70)]
    live = {plan["id"] for plan in call(shared, "GET", "/-/jobs")["plans"]}
    assert live == {id, second, *own[-62:]}
    assert other("DELETE", f"/-/jobs/{id}").status == 403


@pytest.mark.parametrize(
    ("name", "caller", "owner", "may"),
    [
        ("ada", Caller(2001), "ada", True),
        ("ada", Caller(2001), "uid 2001", True),  # The user database did not answer when the pin was made.
        ("ada", Caller(2001), "bo", False),
        ("ada", Caller(2001), "", False),
        ("root", Caller(0), "bo", True),
        ("service", Caller(7460), "", True),
        ("10.0.0.7", Caller(address="10.0.0.7:5"), "10.0.0.7", True),
        ("10.0.0.7", Caller(address="10.0.0.7:5"), "ada", False),
        ("a local user", Caller(), "", True),
    ],
)
def test_who_has_the_right(monkeypatch, name, caller, owner, may):
    monkeypatch.setattr(os, "geteuid", lambda: 7460)
    assert User(name, caller).has_right(owner) == may
