"""What a client's pool of connections does when the daemon stops answering."""

import pytest

from rangefetch.client.channel import Channel
from rangefetch.errors import Unavailable


def test_a_frozen_daemon_costs_one_timeout_for_all_idle_connections(daemon):
    channel = Channel(daemon.socket, timeout=60)
    channel.pool.idle = [channel.connect() for _ in range(8)]
    for connection in channel.pool.idle:
        connection.socket.settimeout(0.1)
    tries = 0
    with daemon.paused(), pytest.raises(Unavailable, match="not answering"):
        for attempt in channel.tries():
            tries += 1
            with attempt:
                attempt.send("GET", "/-/ready")
    assert tries == 1 and not channel.pool.idle


def test_a_channel_with_a_timeout_outlasts_a_shard_that_ends_under_its_first_request(daemon, monkeypatch):
    channel, faults, real = Channel(daemon.socket, timeout=60), [ConnectionResetError(104, "reset")], Channel.connect

    def connect(self):
        if faults:
            raise faults.pop()
        return real(self)

    monkeypatch.setattr(Channel, "connect", connect)
    assert channel.greeting()["shards"] >= 1 and not faults
