"""Sockets that belong to another user of this machine. Making one needs root."""

import http.client
import os
import socket
import sys
from contextlib import closing

from tests.support import forks
from tests.support.daemon import Response
from tests.support.programs import skip_or_fail

STRANGER = 54321
_MAKE = """
import os, socket, sys
uid, family, way = map(int, sys.argv[1:4])
os.setgroups([]), os.setgid(uid), os.setuid(uid)
made = [socket.socket(family) for _ in range(int(sys.argv[4]))]
socket.send_fds(socket.socket(fileno=way), [b"!"], [one.fileno() for one in made])
"""


def sockets_of(uid, count=1, family=socket.AF_INET):
    """New TCP sockets, made by a process of that user."""
    if sys.platform != "linux" or os.geteuid():
        skip_or_fail("a second user needs root, on Linux")
    ours, theirs = socket.socketpair()
    with ours, theirs:
        command = [sys.executable, "-S", "-c", _MAKE, uid, int(family), theirs.fileno(), count]
        done = forks.run(command, pass_fds=[theirs.fileno()])
        assert done.returncode == 0, done.stderr
        return [socket.socket(fileno=number) for number in socket.recv_fds(ours, 1, count)[1]]


def exchange(connection, route, headers=None, method="GET", body=None):
    connection.request(method, route, body, headers=headers or {})
    response = connection.getresponse()
    return Response(response.status, response.headers, response.read())


def connect_as(uid, port, host="127.0.0.1"):
    connection = http.client.HTTPConnection(host, port, timeout=60)
    (connection.sock,) = sockets_of(uid, family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    connection.sock.connect((host, port))
    return connection


def get_as(uid, port, route, headers=None, method="GET", host="127.0.0.1"):
    with closing(connect_as(uid, port, host)) as connection:
        return exchange(connection, route, headers, method)
