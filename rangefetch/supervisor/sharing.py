"""Whether a run would get from a daemon what it would get from one of its own."""

import contextlib
import os
from collections.abc import Collection
from urllib.parse import urlsplit

from rangefetch import store_settings
from rangefetch.client.channel import Channel
from rangefetch.client.control import ControlClient
from rangefetch.config import Address, Settings
from rangefetch.config_files import load_lock
from rangefetch.protocol import lock
from rangefetch.protocol.messages import DaemonStatus
from rangefetch.supervisor.lease import DaemonLease

_TIMEOUT = 30.0


def differences(lease: DaemonLease, settings: Settings, running: DaemonStatus, stores: Collection[str]) -> list[str]:
    """The settings that decide which bytes a run gets, and as whom it writes. The others cost speed at most.

    Another run's daemon must have exactly the same. One that was started by itself was set up for the whole node, so
    it may have a lock, sources and stores for which this run sets nothing, except the `stores` of the run's data.
    """
    found = ["its user"] if stores and running["uid"] != os.geteuid() else []
    if (settings.offline or lease.supervised) and settings.offline != running["offline"]:
        found.append("--offline")
    digest = lock.digest(load_lock(settings)) if settings.locked else None
    if (settings.locked or lease.supervised) and digest != running["lock_digest"]:
        found.append("--locked")
    addresses = [Address(url.hostname or "", url.port or 0) for url in map(urlsplit, running["listen"])]
    values = {name: os.environ.get(name, "") for name in store_settings.ENDPOINTS}
    lead_there = [name for name, value in values.items() if any(address.is_named_in(value) for address in addresses)]
    asked = store_settings.of_environment(os.environ) | store_settings.of_settings(settings)
    with contextlib.closing(Channel(lease.socket, timeout=_TIMEOUT)) as channel:
        return found + ControlClient(channel).differences(asked, ["*"] if lease.supervised else [*stores], lead_there)
