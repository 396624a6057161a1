import socket

import pytest


@pytest.fixture
def no_network(monkeypatch):
    """For an SDK's default chain, in this process. It holds what something tried to reach."""
    tried = []

    def refuse(*arguments, **_):
        tried.append(arguments)
        raise OSError("this test has no network")

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    for name in ("connect", "connect_ex"):
        monkeypatch.setattr(socket.socket, name, refuse)
    return tried


@pytest.fixture
def without():
    """Options for a daemon that cannot import these packages."""

    def options(*packages):
        hide = f"import runpy, sys; sys.modules.update(dict.fromkeys({packages!r}))"
        return {"launcher": ("-c", f"{hide}; runpy.run_module('rangefetch', run_name='__main__')")}

    return options
