"""Loopback ports that stay ours while a server is down, so that a parallel test cannot be given one."""

import socket
import time


def bind(port=0):
    """A bound socket that is not listening: connections to it are refused."""
    reserved = socket.socket()
    reserved.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    for tries_left in reversed(range(500)):
        try:
            reserved.bind(("127.0.0.1", port))
            break
        except OSError:
            # A process that was just forked holds a copy of the old listener until it executes.
            if not tries_left:
                reserved.close()
                raise
            time.sleep(0.01)
    return reserved


def free_port():
    """A port for a program that cannot pick its own."""
    with bind() as reserved:
        return reserved.getsockname()[1]
