"""`rangefetch mount`."""

import contextlib
from collections.abc import Callable
from functools import partial

import click

from rangefetch.child import Parent
from rangefetch.cli.corpus import CORPUS_HELP, corpus_arguments, read_showing_progress
from rangefetch.cli.options import socket_option
from rangefetch.cli.phrases import counted
from rangefetch.client import notices
from rangefetch.client.client import Client
from rangefetch.corpus import Store
from rangefetch.corpus.locations import show
from rangefetch.descriptors import raise_limit
from rangefetch.mount import device
from rangefetch.mount.supervisor import supervise
from rangefetch.mount.tree import Tree
from rangefetch.protocol.sockets import socket_path
from rangefetch.supervisor.lease import DaemonLease, SupervisorOrder
from rangefetch.supervisor.temporary import require_offline_if_asked


@click.command(epilog=CORPUS_HELP)
@corpus_arguments
@click.argument("folder", metavar="DIR")
@click.option("--allow-other", is_flag=True, help="Let every user of this machine read it.")
@click.option("--for-run", is_flag=True, hidden=True)
@socket_option
def mount(
    corpus: tuple[str, ...],
    mix_base: str | None,
    tokenizer: str | None,
    folder: str,
    allow_other: bool,
    for_run: bool,
    socket: str | None,
) -> None:
    """Show a corpus as read-only files in an empty folder, until Ctrl-C.

    The files are laid out as `get` lays them out, and fetched as they are read. It uses the running daemon, or starts
    one with the settings in the RANGEFETCH_* variables.
    """
    with contextlib.ExitStack() as cleanup:
        run = cleanup.enter_context(Parent()) if for_run else None
        device.require_fuse()
        place, path = device.prepare(folder), socket_path(socket)
        keep_daemon = None if run else _lease(path, cleanup)  # A run keeps its own.
        with Store(lambda: Client(path)) as store:
            require_offline_if_asked(store.client)
            found = read_showing_progress(corpus, store, None, mix_base=mix_base, tokenizer=tokenizer)
        tree = Tree([*found.shards, *found.indexes])
        raise_limit()  # Each read that waits has a connection.
        with Client(path) as client:
            client.control.status()  # A client that has met the daemon waits out its restarts.
        device.warn_of_timeouts()
        announce = partial(print, f"Mounted {counted(len(tree.files), 'file')} on {show(place)}", flush=True)
        supervise(
            place,
            tree,
            client,
            run,
            keep_daemon,
            allow_other=allow_other,
            mounted=run.report_ready if run else announce,
        )


def _lease(path: str, cleanup: contextlib.ExitStack) -> Callable[[], None]:
    """Returns once a daemon serves. The result replaces that daemon if it has been lost."""
    lease, order = DaemonLease(path), SupervisorOrder({"socket": path}, any_port=True)
    cleanup.callback(lease.end)
    lease.begin(order)

    def replace_if_lost() -> None:
        try:
            if lease.replace_if_lost(order):
                notices.say("the daemon had gone, so this mount started one")
        except OSError as error:
            notices.warn(f"the daemon has gone, and so far cannot be replaced: {error}")

    return replace_if_lost
