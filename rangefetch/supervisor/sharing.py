"""Whether a run would get from a daemon, and from its address, what it would get from a daemon of its own."""

import contextlib
import errno
import os
import socket
from collections.abc import Mapping, Sequence
from urllib.parse import urlsplit

from rangefetch import store_settings
from rangefetch.client.control import ControlClient
from rangefetch.config import Address, Settings
from rangefetch.config_files import load_lock
from rangefetch.errors import Invalid, printable
from rangefetch.protocol import lock
from rangefetch.protocol.messages import DaemonStatus

_SEARCHED = 4 * 1024 * 1024


def other_stores(control: ControlClient, settings: Settings, running: DaemonStatus, of_a_run: bool) -> list[str]:
    """The endpoints, credentials and sources in which the daemon differs.

    Another run's daemon must have exactly the same. One that was started by itself was set up for the whole node, so
    it may have stores and sources for which this run sets nothing.
    """
    addresses = [Address(url.hostname or "", url.port or 0) for url in map(urlsplit, running["listen"])]
    values = {name: os.environ.get(name, "") for name in store_settings.ENDPOINTS}
    lead_there = [name for name, value in values.items() if any(address.is_named_in(value) for address in addresses)]
    asked = store_settings.of_environment(os.environ) | store_settings.of_settings(settings)
    return control.differences(asked, of_a_run, lead_there)


def require_same(control: ControlClient, settings: Settings, running: DaemonStatus, of_a_run: bool) -> None:
    """Other settings of a shared daemon cost speed at most. These decide which bytes a run gets."""
    lacking = ["--offline"] if settings.offline and not running["offline"] else []
    if settings.locked and running["lock_digest"] != lock.digest(load_lock(settings)):
        lacking.append(f"--locked {settings.locked} as that file is now")
    faults = [f"does not have {' or '.join(lacking)}"] if lacking else []
    if differing := other_stores(control, settings, running, of_a_run):
        faults.append(f"differs from this run in {printable(', '.join(differing), 1000)}")
    if faults:
        raise Invalid(
            f"the daemon that is running at {printable(settings.socket)} {', and '.join(faults)}. "
            "Restart it, or give this run a --socket and a --cache-dir of its own."
        )


def what_names(address: Address, command: Sequence[str], environ: Mapping[str, str]) -> str:
    """The variable, the argument or the argument's file that has this address written in it, if there is one."""
    for name, value in environ.items():
        # A run replaces RANGEFETCH_URL, and no_proxy sends nothing anywhere.
        if address.is_named_in(value) and name != "RANGEFETCH_URL" and name.lower() != "no_proxy":
            return printable(name)
    for word in command:
        if address.is_named_in(word):
            return "the command"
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
