"""`rangefetch mount`."""

import contextlib
import gc
from collections.abc import Callable, Sequence
from functools import partial

import click

from rangefetch import memory
from rangefetch.child import Parent
from rangefetch.cli.corpus import CORPUS_HELP, corpus_arguments, read_showing_progress, require_remote
from rangefetch.cli.options import socket_option
from rangefetch.cli.phrases import counted
from rangefetch.client import notices
from rangefetch.client.client import Client
from rangefetch.corpus import Store
from rangefetch.corpus.locations import show
from rangefetch.corpus.served_names import with_served_names
from rangefetch.descriptors import raise_limit
from rangefetch.mount import device
from rangefetch.mount.members import Members
from rangefetch.mount.supervisor import supervise
from rangefetch.mount.tree import Tree
from rangefetch.protocol.sockets import socket_path
from rangefetch.supervisor.lease import DaemonLease, SupervisorOrder, cache_warnings
from rangefetch.supervisor.temporary import require_offline_if_asked

_MOST_SERVERS = 16
_MOST_NAMED = 20


@click.command(epilog=CORPUS_HELP)
@corpus_arguments
@click.argument("folder", metavar="DIR")
@click.option("--allow-other", is_flag=True, help="Let every user of this machine read the mount.")
@click.option(
    "--workers",
    type=click.IntRange(0, 128),
    envvar="RANGEFETCH_WORKERS",
    metavar="N",
    help=f"Processes that answer the kernel. [default: as many as the daemon has, up to {_MOST_SERVERS}]",
)
@click.option("--for-run", type=(int, str), hidden=True)
@socket_option
def mount(
    corpus: tuple[str, ...],
    mix_base: str | None,
    tokenizer: str | None,
    folder: str,
    allow_other: bool,
    workers: int | None,
    for_run: tuple[int, str] | None,
    socket: str | None,
) -> None:
    """Show a corpus as read-only files in an empty folder, until Ctrl-C.

    The files are laid out as `get` lays them out, and fetched as they are read. `mount` uses the running daemon, or
    starts one with the settings in the RANGEFETCH_* variables.
    """
    with contextlib.ExitStack() as cleanup:
        run = cleanup.enter_context(Parent()) if for_run else None
        device.require_fuse()
        place, path = device.prepare(folder), socket_path(socket)
        members = Members(*for_run) if for_run else None
        keep_daemon = (lambda: None) if run else _lease(path, cleanup)  # A run keeps its own.
        tree, shards = _read_tree(corpus, path, mix_base=mix_base, tokenizer=tokenizer)
        gc.collect()
        gc.freeze()  # A collection in a server would copy the pages that it shares with the others.
        memory.give_back()
        raise_limit()  # Each read that waits has a connection.
        device.warn_of_timeouts()
        announce = partial(print, f"Mounted {counted(tree.files, 'file')} on {show(place)}", flush=True)
        supervise(
            place,
            tree,
            path,
            members,
            keep_daemon,
            servers=max(min(shards, _MOST_SERVERS) if workers is None else workers, 1),
            allow_other=allow_other,
            mounted=run.report_ready if run else announce,
        )


def _read_tree(corpus: Sequence[str], path: str, **mix: str | None) -> tuple[Tree, int]:
    """With the number of the daemon's workers. Nothing else of the corpus outlives this call."""
    left_out: list[str] = []
    with Store(lambda: Client(path)) as store:
        require_offline_if_asked(store.client)
        store.listed = {}
        require_remote(found := read_showing_progress(corpus, store, None, **mix))
        found, nameless = with_served_names(found, store)
        left_out += (f"a link could not be asked for its file's name: {error}" for error in nameless.values())
        try:
            tree = Tree([*found.shards, *found.indexes], store.listed, left_out.append)
        finally:
            more = [f"{len(left_out) - _MOST_NAMED:,} more are left out"] if left_out[_MOST_NAMED:] else []
            for line in [*left_out[:_MOST_NAMED], *more]:
                click.echo(f"warning: {line}", err=True)
        return tree, store.client.control.status()["workers"]


def _lease(path: str, cleanup: contextlib.ExitStack) -> Callable[[], None]:
    """Returns once a daemon serves. The result replaces that daemon if it has been lost."""
    lease, order = DaemonLease(path), SupervisorOrder({"socket": path}, any_port=True)
    cleanup.callback(lease.end)
    for warning in cache_warnings(lease.begin(order)):
        notices.warn(warning)

    def replace_if_lost() -> None:
        try:
            if lease.replace_if_lost(order):
                notices.say("the daemon had gone, so this mount started one")
        except OSError as error:
            notices.warn(f"the daemon has gone, and so far cannot be replaced: {error}")

    return replace_if_lost
