import contextlib
import socket
import sys
import tempfile

import pytest

from rangefetch import config
from rangefetch.server import listeners


def congestion_control(one):
    return one.getsockopt(socket.IPPROTO_TCP, socket.TCP_CONGESTION, 16).rstrip(b"\0")


@contextlib.contextmanager
def bound(listen, inherited=None):
    with tempfile.TemporaryDirectory(dir="/tmp") as folder:
        flags = {"socket": f"{folder}/s", "listen": listen, "allow": ["s3://bucket"], "open_reads": True}
        with contextlib.closing(listeners.bind(config.build(flags, {}, {}), None, inherited)) as held:
            yield held.tcp


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a socket choose")
@pytest.mark.parametrize("inherit", [False, True])
def test_replies_over_loopback_are_not_paced(inherit):
    inherited = listeners.Listeners(tcp=socket.create_server(("127.0.0.1", 0))) if inherit else None
    with (
        bound("127.0.0.1:0", inherited) as listener,
        socket.create_connection(listener.getsockname()),
        listener.accept()[0] as accepted,
    ):
        assert congestion_control(accepted) == b"reno"


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux lets a socket choose")
def test_a_listener_for_other_hosts_keeps_the_hosts_congestion_control():
    unbound = socket.socket()  # Its address is 0.0.0.0, though nobody can reach it.
    default = congestion_control(unbound)
    with bound("0.0.0.0:0", listeners.Listeners(tcp=unbound)) as listener:
        assert congestion_control(listener) == default
