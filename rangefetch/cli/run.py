"""`rangefetch run`: a command with a daemon beside it."""

import contextlib
import os
import shutil
import threading
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import click

from rangefetch.cli import run_data, run_summary
from rangefetch.cli.phrases import counted
from rangefetch.cli.serve import serve_options
from rangefetch.client.client import Client
from rangefetch.client.control import poll_status
from rangefetch.config import Settings
from rangefetch.config_files import load_settings
from rangefetch.errors import Error, Invalid, printable
from rangefetch.mount.for_run import RunMounts, parse_mounts
from rangefetch.supervisor import redirects as steering
from rangefetch.supervisor.addresses import SharedAddress
from rangefetch.supervisor.daemons import DaemonChoice
from rangefetch.supervisor.registration import Registration
from rangefetch.supervisor.run import Command

_SHOWN_SETTINGS = ("locked", "cache_dir", "max_size")
_EXAMPLES = """\b
Examples:
  rangefetch run --data s3://bucket/tokens/ -- torchrun train.py
  rangefetch run --data hf://datasets/ORG/REPO --report report.json -- python train.py
  rangefetch run --data shards.txt --write-lock data.lock -- python train.py
  rangefetch run --data data.lock -- python train.py
  rangefetch run --mount s3://bucket/tokens/=data -- python train.py

Every option of `rangefetch serve` works too, for a daemon that the run starts. An OLMo-core mix takes --mix-base and
--tokenizer.
"""


@click.command(context_settings={"allow_interspersed_args": False}, options_metavar="[OPTIONS] --", epilog=_EXAMPLES)
@click.option(
    "--data",
    "corpora",
    multiple=True,
    metavar="CORPUS",
    help="What the command reads: a prefix, a pattern, a list, an index or a lock. Repeatable.",
)
@click.option(
    "--mount",
    "mounts",
    multiple=True,
    metavar="CORPUS=DIR",
    help="Mount a corpus on an empty folder while the command runs. Repeatable.",
)
@click.option("--olmo", "for_olmo", is_flag=True, help="The command trains OLMo, so take the data from its config.")
@click.option("--report", metavar="FILE", help="Write what the run read, and how long it waited, as JSON.")
@click.option("--write-lock", metavar="FILE", help="Record the version of each file that the run read.")
@click.option(
    "--redirect",
    "redirects",
    multiple=True,
    metavar="KIND",
    type=click.Choice(list(steering.REDIRECTS), case_sensitive=False),
    help=f"Set a loader's own variables too: {', '.join(steering.REDIRECTS)}. Repeatable.",
)
@click.option("--mix-base", hidden=True)
@click.option("--tokenizer", hidden=True)
@partial(serve_options, shown=_SHOWN_SETTINGS)
@click.argument("words", nargs=-1, required=True, type=click.UNPROCESSED, metavar="COMMAND...")
def run(
    words: Sequence[str],
    corpora: Sequence[str],
    mounts: Sequence[str],
    for_olmo: bool,
    report: str | None,
    write_lock: str | None,
    redirects: Sequence[str],
    mix_base: str | None,
    tokenizer: str | None,
    **flags: Any,
) -> None:
    """Run a command whose data is read through the daemon.

    For the whole run, each file keeps the version that it had at its first read. Checkpoints and all other
    requests reach their store untouched. `run` exits with the command's status.
    """
    command, folders, data = Command(), parse_mounts(mounts), run_data.prefixes_among(corpora)
    flags["locked"] = flags["locked"] or run_data.lock_among(corpora)
    settings, launch = load_settings(flags), None
    if (flag := "data" if corpora else "olmo" if for_olmo else redirects and "redirect") and settings.listen is None:
        raise Invalid(f"--{flag} needs a TCP listener, so it cannot go with --no-listen")
    _require_outputs(report, write_lock)
    _require_program(words[0])
    if for_olmo:
        from rangefetch.cli import olmo  # It loads NumPy.
        from rangefetch.formats.olmo.launch import Launch

        launch = Launch(words)
    shared = SharedAddress(settings, words, os.environ)
    choice = DaemonChoice(settings, flags, _say, shared.may_move)
    for prefix in settings.allow if redirects else ():
        data.kinds.add(prefix.partition("://")[0])
    choice.stores = data.stores
    choice.choose()
    with contextlib.ExitStack() as cleanup:
        leave = cleanup.enter_context(contextlib.ExitStack())
        leave.callback(_leave, choice)
        run_data.add_corpora(
            data, corpora, choice.lease.socket, settings.locked, mix_base=mix_base, tokenizer=tokenizer
        )
        if data.stores != choice.stores:
            choice.stores = data.stores
            choice.confirm(choice.status)
        shared.settle(choice.status, _say)
        wanted = steering.Steering.of(redirects, data if corpora else None, settings)
        data.add_files(launch.urls if launch else ())
        name = f"{os.path.basename(words[0])}-{os.getpid()}"
        registered = Registration(cleanup, choice, settings, data, name, _say, write_lock is not None)
        with Client(registered.socket) as client:
            url = registered.address and f"http://{registered.address}{client.control.secret_step}"
        _advise(settings, redirects)
        variables = wanted.variables(registered.socket, url, registered.secret, os.environ, registered.folder)
        environment = shared.moved_to(registered.address, os.environ) | variables
        with contextlib.ExitStack() as while_running:
            # A run that writes a lock must see every read, so it shares no mount.
            group = registered.socket if write_lock else choice.lease.socket
            own = while_running.enter_context(RunMounts(registered.socket, group, settings.workers))
            for folder, named in folders.items():
                own.add(folder, named)
            if launch is not None and url is not None:
                words = olmo.command(launch, registered.socket, url, str(registered.folder))
                _beside(while_running, partial(olmo.fetch_ahead, launch, registered.socket, _say))
            try:
                words = list(shared.moved_to(registered.address, dict(enumerate(words))).values())
                command.start(words, environment, (choice.lease.descriptor, registered.link.fileno()), own.enter)
            except OSError as error:
                _say(f"{printable(words[0])}: {error.strerror}")
                raise SystemExit(126) from None
            status = command.wait()
        endpoints = steering.endpoints_among(variables)
        if endpoints and (left := registered.leave_to_stragglers()):
            leave.pop_all()
            _say(f"the daemon goes on serving what the command has left running: pid {', '.join(map(str, left[:9]))}")
        registered.end()
        has_data = bool(corpora or folders or for_olmo or (redirects and settings.allow))
        for line in run_summary.summary(registered.totals, endpoints, has_data, own.has_joined):
            _say(line)
        raise SystemExit(_write_outputs(registered, report, write_lock, status))


def _say(line: str) -> None:
    with contextlib.suppress(OSError):  # A closed stderr must not cost the command its daemon or its exit status.
        os.write(2, f"rangefetch: {line}\n".encode(errors="replace"))


def _require_program(program: str) -> None:
    if shutil.which(program) is None:
        found = "/" in program and os.path.exists(program)
        _say(f"{printable(program)}: {'not executable' if found else 'command not found'}")
        raise SystemExit(126 if found else 127)


def _require_outputs(report: str | None, write_lock: str | None) -> None:
    if report is not None:
        run_summary.require_writable("--report", report)
    if write_lock is not None:
        run_summary.require_writable("--write-lock", write_lock)
        run_summary.require_no_other_file(write_lock)
        if report is not None and os.path.realpath(report) == os.path.realpath(write_lock):
            raise Invalid("--report and --write-lock name the same file")


def _advise(settings: Settings, redirects: Sequence[str]) -> None:
    for name in sorted({"r2", "weka"}.intersection(redirects) - {source.name for source in settings.sources}):
        _say(
            f'--redirect {name} needs a source called {name} in the --config file, with url = "s3://" and its endpoint'
        )


def _beside(while_running: contextlib.ExitStack, work: Callable[[threading.Event], None]) -> None:
    """The work is given the event of the command's end."""
    thread = threading.Thread(target=work, args=(ended := threading.Event(),), daemon=True)
    thread.start()
    while_running.callback(thread.join, 2.0)
    while_running.callback(ended.set)


def _write_outputs(registered: Registration, report: str | None, write_lock: str | None, status: int) -> int:
    """Returns the exit status. A file that cannot be written turns a success into a failure."""
    failed = False
    try:
        if write_lock is not None and registered.lock_rows is not None:
            _say(run_summary.write_lock(write_lock, registered.lock_rows))
    except Error as error:
        _say(str(error))
        failed = True
    try:
        if report is not None:
            run_summary.write_report(report, registered.totals, status)
    except Error as error:
        _say(str(error))
        failed = True
    return status or int(failed)


def _leave(choice: DaemonChoice) -> None:
    jobs = 0
    with contextlib.suppress(Error):
        jobs = sum(job["phase"] not in (None, "receiving") for job in poll_status(choice.lease.socket, 2.0)["jobs"])
    if choice.lease.end() and jobs:
        _say(f"the daemon stopped with {counted(jobs, 'job')} unfinished, which its next start resumes")
