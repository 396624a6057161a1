"""Forks, kills, interrupts and leftovers."""

import multiprocessing
import os
import resource
import shutil
import signal
import socket
import stat
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from operator import methodcaller

import pytest

import rangefetch
from rangefetch.ranges import PAGE
from tests.faults.shards import MIB, Shard, in_parallel
from tests.support import faults
from tests.support.daemon import Daemon
from tests.support.waiting import wait_until

pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


def in_forks(work, count):
    processes = [multiprocessing.get_context("fork").Process(target=work, args=(n,)) for n in range(count)]
    try:
        for process in processes:
            process.start()
        wait_until(lambda: all(process.exitcode is not None for process in processes), "the workers")
        assert [process.exitcode for process in processes] == [0] * count
    finally:
        for process in processes:
            process.kill()


def test_workers_forked_after_a_read_each_get_their_own_bytes(client, origin):
    shard = Shard(origin, 1024 * PAGE)
    shard.read(client)

    def work(number):
        for page in range(1016 + number, 0, -40):
            shard.read(client, page * PAGE)
        client.close()

    in_forks(work, 8)
    shard.read(client, 3 * PAGE)


def test_a_fork_while_other_threads_are_inside_the_client(client, origin):
    held, shard, done = Shard(origin), Shard(origin, 256 * PAGE), threading.Event()
    origin.fault = faults.on_path(held.key, faults.hold(done))

    def keep_reading():
        while not done.is_set():
            shard.read(client)

    with ThreadPoolExecutor() as pool:
        reads = [pool.submit(held.read, client), pool.submit(keep_reading)]
        try:
            wait_until(lambda: any(request.key == held.key for request in origin.requests), "the held read")
            in_forks(lambda number: [shard.read(client, page * PAGE) for page in (5, 200 - 4 * number)], 16)
        finally:
            done.set()
        for read in reads:
            read.result()


def test_a_used_client_and_its_errors_travel_to_and_from_a_spawned_process(client, shard):
    shard.read(client)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        assert pool.submit(methodcaller("read", shard.url, 9, 99), client).result() == shard.content[9:108]
        with pytest.raises(rangefetch.NotFound):
            pool.submit(methodcaller("size", shard.url + ".absent"), client).result()


@pytest.mark.parametrize("interruption", [KeyboardInterrupt, TimeoutError])
def test_an_interrupted_read_leaves_no_reply_for_the_next(client, origin, shard, interruption):
    shard.read(client, 60 * PAGE)
    answer, main = threading.Event(), threading.get_ident()

    def interrupt(*_):
        raise interruption("stop")

    def signal_then_answer(*_):
        signal.pthread_kill(main, signal.SIGUSR1)
        answer.wait(20)

    origin.fault = faults.first(1, faults.chain(signal_then_answer))
    previous = signal.signal(signal.SIGUSR1, interrupt)
    try:
        with pytest.raises(interruption):
            shard.read(client, 5 * PAGE)
            answer.wait(20)
    finally:
        signal.signal(signal.SIGUSR1, previous)
        answer.set()
    for page in (40, 20, 5):
        shard.read(client, page * PAGE)


def test_a_file_abandoned_midway_does_not_disturb_later_reads(client, origin):
    shard = Shard(origin, 64 * MIB)
    file = client.open(shard.url)
    for _ in range(4):
        file.read(MIB)
    shard.read(client, 50 * MIB, MIB)
    del file
    shard.read(client, 40 * MIB, MIB)


@pytest.mark.parametrize("end", ["kill", "stop"])
def test_clients_repeat_their_reads_when_the_daemon_ends_mid_write(daemon, origin, end):
    shards, client = [Shard(origin, 8 * MIB) for _ in range(4)], daemon.client()
    shards[0].read(client)
    origin.fault = faults.cut(256 * 1024, "stall")
    with ThreadPoolExecutor() as pool:
        reads = [pool.submit(shard.read_all, client) for shard in shards]
        wait_until(lambda: len(daemon.segments()) > 1, "writes to begin")
        getattr(daemon, end)()
        origin.fault = None
        daemon.start()
        for read in reads:
            read.result()
    for shard in shards:
        shard.get(daemon, 0, shard.size)


@contextmanager
def refused(*flags, **options):
    """The log of a daemon that must exit with an error."""
    daemon = Daemon(*flags, **options)
    try:
        daemon.spawn()
        assert daemon.process.wait(60) in (1, 2)
        yield daemon.log
    finally:
        daemon.close()


def test_a_second_daemon_leaves_a_live_socket_and_a_busy_port_alone(patient, shard):
    with refused(socket=patient.socket) as log:
        assert patient.socket in log
    with refused("--listen", f"127.0.0.1:{patient.port}") as log:
        assert str(patient.port) in log
    shard.get(patient, over="socket")


def test_another_programs_live_socket_is_left_alone(short_path):
    with socket.socket(socket.AF_UNIX) as other:
        other.bind(path := str(short_path / "other.sock"))
        other.listen()
        inode = os.stat(path).st_ino
        with refused(socket=path) as log:
            assert path in log
        assert os.stat(path).st_ino == inode


def test_a_regular_file_at_the_socket_path_is_left_alone(short_path):
    (path := short_path / "notes").write_text("mine")
    with refused(socket=path) as log:
        assert str(path) in log
    assert path.read_text() == "mine"


def path_of(folder, size, letter="x"):
    path = f"{folder}/{letter * 20}"
    return path + "x" * (size - len(path.encode()))


def test_the_longest_socket_path_works(start_daemon, short_path, shard):
    longest = 107 if os.uname().sysname == "Linux" else 103
    shard.read(start_daemon(socket=path_of(short_path, longest, "é")).client())


@pytest.mark.parametrize(("size", "letter"), [(108, "x"), (108, "é"), (200, "x")])
def test_a_longer_socket_path_is_refused_up_front_by_daemon_and_client(short_path, shard, size, letter):
    path = path_of(short_path, size, letter)
    with refused(socket=path) as log:
        assert str(size) in log
    with pytest.raises(rangefetch.Invalid, match=str(size)):
        rangefetch.Client(path).size(shard.url)


def test_a_client_that_never_reached_a_daemon_says_how_to_start_one(short_path, shard):
    with pytest.raises(rangefetch.Unavailable, match="rangefetch serve"):
        rangefetch.Client(str(short_path / "none.sock")).size(shard.url)


def splice(one, other):
    def pump(source, sink):
        with source.makefile("rb", 0) as incoming, sink.makefile("wb") as outgoing:
            while data := incoming.read(1 << 16):
                outgoing.write(data)
                outgoing.flush()
        sink.shutdown(socket.SHUT_WR)

    with one, other:
        in_parallel(lambda ends: pump(*ends), [(one, other), (other, one)])


def test_64_clients_get_through_a_backlog_of_one(patient, shard, short_path):
    path, arrived = str(short_path / "narrow.sock"), threading.Barrier(65)

    def read(number):
        with rangefetch.Client(path) as client:
            arrived.wait()
            shard.read(client, number * PAGE)

    with socket.socket(socket.AF_UNIX) as narrow, ThreadPoolExecutor(256) as pool:
        narrow.bind(path)
        narrow.listen(1)
        narrow.settimeout(0.5)
        reads = [pool.submit(read, number) for number in range(64)]
        arrived.wait()
        assert not threading.Event().wait(0.5)  # The late accept is the fault.
        while not all(read.done() for read in reads):
            try:
                accepted, _ = narrow.accept()
            except TimeoutError:
                continue
            (onward := socket.socket(socket.AF_UNIX)).connect(patient.socket)
            pool.submit(splice, accepted, onward)
        narrow.close()
        for read in reads:
            read.result()


def test_a_paused_daemon_has_room_for_a_crowd_in_its_backlog(daemon, shard):
    client = daemon.client()
    shard.read(client)
    daemon.process.send_signal(signal.SIGSTOP)
    with ExitStack() as stack, ThreadPoolExecutor() as pool:
        stack.callback(daemon.process.send_signal, signal.SIGCONT)
        read = pool.submit(shard.read, client, 40 * PAGE)
        try:
            for _ in range(128):
                waiting = stack.enter_context(socket.socket(socket.AF_UNIX))
                waiting.setblocking(False)
                waiting.connect(daemon.socket)
        finally:
            daemon.process.send_signal(signal.SIGCONT)
        read.result()


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGINT], ids=["SIGTERM", "SIGINT"])
def test_the_daemon_stops_despite_idle_clients_a_deaf_one_and_a_stalled_origin(daemon, origin, how):
    stalled, large = Shard(origin), Shard(origin, 256 * MIB)
    origin.fault = faults.on_path(stalled.key, faults.stall())
    large.read(daemon.client())
    idle, waiting, deaf = connections = [daemon.connect() for _ in range(3)]
    idle.connect()
    waiting.request("GET", daemon.address(stalled.url).removeprefix(daemon.base))
    deaf.request("GET", daemon.address(large.url).removeprefix(daemon.base))
    wait_until(lambda: origin.bytes_sent > MIB and stalled.key in str(origin.requests), "both fetches")
    assert stat.S_IMODE(os.stat(daemon.socket).st_mode) == 0o600
    assert daemon.stop(how) == 0
    assert not os.path.exists(daemon.socket)
    for connection in connections:
        connection.close()


def limit_descriptors(soft, hard=None):
    def preexec():
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard or resource.getrlimit(resource.RLIMIT_NOFILE)[1]))

    return preexec


def test_100_clients_read_500_shards_from_a_daemon_with_64_descriptors(start_daemon, origin):
    daemon = start_daemon("--deadline", "60s", preexec=limit_descriptors(64, 64))
    shards = [Shard(origin, 2 * PAGE) for _ in range(500)]
    in_parallel(
        lambda n: [shard.read(client, 0) for client in [daemon.client()] for shard in shards[n::100]],
        range(100),
    )
    assert daemon.metric("rangefetch_cache_corruptions_total") == 0
    assert daemon.log.count("\n") < 50
    assert Shard(origin).cache(daemon)


def test_a_low_soft_limit_is_raised(start_daemon, shard):
    daemon = start_daemon(preexec=limit_descriptors(64))
    with ExitStack() as stack:
        for _ in range(200):
            stack.enter_context(socket.create_connection(("127.0.0.1", daemon.port)))
        wait_until(lambda: daemon.status()["load"]["connections"] > 200, "every connection")
        assert shard.cache(daemon)


def test_a_client_keeps_few_descriptors_however_many_shards_it_reads(daemon, origin):
    shards = [Shard(origin, 100) for _ in range(400)]
    daemon.client().read_many([(shard.url, 0, 100) for shard in shards])

    def work(_):
        limit_descriptors(len(os.listdir("/dev/fd")) + 300)()
        client = daemon.client()
        for shard in shards * 2:
            shard.read_all(client)
        shutil.copyfile(os.devnull, daemon.folder / "room-for-two-more")

    in_forks(work, 1)
