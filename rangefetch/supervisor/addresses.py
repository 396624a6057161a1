"""The daemon's own TCP address, where a run's command has it written down. A run has a listener of its own."""

import contextlib
import errno
import os
import socket
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar
from urllib.parse import urlsplit

from rangefetch.client.control import hello
from rangefetch.config import Address, Settings
from rangefetch.errors import Invalid, printable
from rangefetch.protocol.messages import DaemonStatus

K = TypeVar("K")

_SEARCHED = 4 * 1024 * 1024


class SharedAddress:
    def __init__(self, settings: Settings, command: Sequence[str], environ: Mapping[str, str]) -> None:
        """Raises if the command names the default address, and another program has that."""
        self._command = command
        self._actual: Address | None = None
        self._usual = usual = None if "listen" in settings.given_by else settings.listen
        self._named_by = _what_names(usual, command, environ) if usual else ""
        self.may_move = not self._named_by and settings.given_by.get("listen") != "--listen"
        """Whether a daemon may take another port if the one in the settings is taken."""
        if usual and self._named_by and is_taken(usual) and not hello(settings.socket):
            raise self._refusal()

    def settle(self, status: DaemonStatus, say: Callable[[str], None]) -> None:
        """The run's daemon has been chosen."""
        url = urlsplit(next((url for url in status["listen"] if url.startswith("http://")), ""))
        self._actual = Address(url.hostname, url.port) if url.hostname and url.port else None
        if self._usual and self._named_by and not self._usual.is_named_in(url.geturl()):
            raise self._refusal()
        if self._actual and (file := _file_naming(self._actual, self._command)):
            say(
                f"{file} names {self._actual}. Reads there do not belong to this run, so they may see a file change. "
                "Use the data's own URLs with --data, or $RANGEFETCH_URL."
            )

    def moved_to(self, address: str | None, texts: Mapping[K, str]) -> dict[K, str]:
        """Variables or arguments, with the run's address in each URL that has the daemon's."""
        if address is None or self._actual is None:
            return dict(texts)
        return {name: self._actual.replaced_in(text, address) for name, text in texts.items()}

    def _refusal(self) -> Invalid:
        return Invalid(
            f"{self._named_by} names {self._usual}, which is not the address of this run's daemon. Use --data or "
            "$RANGEFETCH_URL there. If the command does not read from that address, give --listen 127.0.0.1:0."
        )


def _what_names(address: Address, command: Sequence[str], environ: Mapping[str, str]) -> str:
    """The variable, the argument or the argument's file that has this address written in it, if there is one."""
    for name, value in environ.items():
        # A run replaces RANGEFETCH_URL, and no_proxy sends nothing anywhere.
        if address.is_named_in(value) and name != "RANGEFETCH_URL" and name.lower() != "no_proxy":
            return printable(name)
    return "the command" if any(map(address.is_named_in, command)) else _file_naming(address, command)


def _file_naming(address: Address, command: Sequence[str]) -> str:
    for word in command:
        with contextlib.suppress(OSError, ValueError):
            if os.path.isfile(path := word.rpartition("=")[2]) and os.path.getsize(path) <= _SEARCHED:
                with open(path, encoding="latin-1") as file:
                    if f":{address.port}" in (text := file.read()) and address.is_named_in(text):
                        return printable(path)
    return ""


def is_taken(address: Address) -> bool:
    try:
        socket.create_server(address, family=socket.AF_INET6 if ":" in address.host else socket.AF_INET).close()
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False
