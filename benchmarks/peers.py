"""The caches under test, each with its best settings, and the fast origin.

A cache is a context manager that takes an origin's base URL and its objects' names, starts with an empty
folder and yields a Peer.
"""

import contextlib
import os
import resource
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import trustme

from benchmarks import loops, readers
from benchmarks.processes import listening, program
from benchmarks.shards import MiB
from tests.support.daemon import Daemon
from tests.support.environment import program_of
from tests.support.ports import free_port

OURS, OTHER = "rangefetch", "the other checkout"
FOUR = "rangefetch, --workers 4"
NGINX_LARGE, NGINX_SMALL = NGINX = "nginx, 1 MiB slices", "nginx, 16 KiB slices"
RCLONE, RCLONE_TUNED = "rclone", "rclone, parallel streams"
FSSPEC, S5CMD = "fsspec blockcache", "s5cmd"
RCLONE_MOUNT, S3FS = "rclone mount", "s3fs"
OBSTORE_THREADS, OBSTORE_ASYNC = OBSTORE = "obstore, threads", "obstore, asyncio"
MOSAICML = "MosaicML streaming"
PEERS = (MOSAICML, *NGINX, RCLONE, RCLONE_TUNED, FSSPEC, S5CMD, RCLONE_MOUNT, S3FS, *OBSTORE)

_NGINX = """
daemon off; {user} worker_processes {workers}; worker_rlimit_nofile {files};
pid nginx.pid; error_log stderr crit;
events {{ worker_connections 2048; }}
http {{
    access_log off; sendfile on; tcp_nopush on; keepalive_requests 100000000;
    open_file_cache max={open_files} inactive=10m; open_file_cache_valid 10m;
    default_type application/octet-stream;
    client_body_temp_path temp; proxy_temp_path temp; fastcgi_temp_path temp;
    scgi_temp_path temp; uwsgi_temp_path temp;
    {http}
    server {{ listen 127.0.0.1:{port} backlog=4096 {tls}; {server} }}
}}
"""
# nginx tries each server once, so naming the origin several times is what gives it retries.
_UPSTREAM = """
    proxy_cache_path cache levels=1 keys_zone=slices:32m inactive=1d use_temp_path=off {limit};
    upstream origin {{ {servers} keepalive 64; keepalive_requests 100000000; }}
"""
_SLICES = """
    location / {{
        slice {size}; proxy_cache slices; proxy_cache_key $uri$slice_range; proxy_cache_valid 206 1d;
        proxy_pass http://origin; proxy_http_version 1.1;
        proxy_set_header Range $slice_range; proxy_set_header Connection "";
        proxy_buffers 16 128k; proxy_busy_buffers_size 512k; proxy_temp_file_write_size 512k;
        proxy_read_timeout {milliseconds}ms;
        proxy_next_upstream error timeout invalid_header http_500 http_502 http_503 http_504 http_429;
    }}
"""


@dataclass(frozen=True)
class Peer:
    urls: list[str]
    """What to ask it for."""
    folder: Path
    opener: Callable
    """Makes its fastest `read(index, offset, length)` from Python."""
    open_stream: Callable = loops.download
    pid: int = 0


@contextlib.contextmanager
def _folder():
    with tempfile.TemporaryDirectory(prefix="rf-peer-") as folder:
        yield Path(folder)


@contextlib.contextmanager
def _nginx(folder, server, http="", workers="auto", tls=False):
    port, files = free_port(), min(resource.getrlimit(resource.RLIMIT_NOFILE)[1], 65536)
    user = "user root;" if os.geteuid() == 0 else ""  # Else its workers could not enter the folder.
    places = {"port": port, "files": files, "open_files": files * 7 // 8, "user": user, "tls": "ssl" if tls else ""}
    (folder / "nginx.conf").write_text(_NGINX.format(server=server, http=http, workers=workers, **places))
    with listening([program("nginx"), "-p", str(folder), "-c", "nginx.conf"], port, folder) as started:
        yield started


@contextlib.contextmanager
def fast_origin(shards):
    """Yields its base URL. `/copy-N/NAME` is another object with the bytes of NAME."""
    server = f'root "{shards.folder}"; autoindex on; rewrite ^/copy-[0-9]+(/.*)$ $1;'
    with _folder() as folder, _nginx(folder, server, workers=1) as (base, _):
        yield base


@contextlib.contextmanager
def tls_store(shards):
    """`fast_origin` over TLS, where each `copy-N` serves as an S3 bucket. Yields the variables that lead there."""
    with _folder() as folder:
        authority = trustme.CA()
        authority.cert_pem.write_to_path(folder / "ca.pem")
        authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "server.pem")
        server = f'root "{shards.folder}"; rewrite ^/copy-[0-9]+(/.*)$ $1;'
        server += "ssl_certificate server.pem; ssl_certificate_key server.pem; ssl_ciphers ECDHE+AES128+AESGCM;"
        with _nginx(folder, server, tls=True) as (base, _):
            endpoint = base.replace("http:", "https:")
            yield {"AWS_ENDPOINT_URL": endpoint, "S3_ENDPOINT_URL": endpoint, "AWS_CA_BUNDLE": str(folder / "ca.pem")}


def _served(base, names, folder, pid=0):
    urls = [f"{base}/{name}" for name in names]
    return Peer(urls, folder, partial(readers.keep_alive, urls), pid=pid)


@contextlib.contextmanager
def direct(origin, names):
    with _folder() as folder:
        yield _served(origin, names, folder)


@contextlib.contextmanager
def ours(origin, names, flags=(), checkout=None):
    with Daemon(*flags, **program_of(checkout)) as daemon:
        urls = [f"{origin}/{name}" for name in names]
        opener = partial(readers.client, daemon.socket, urls, checkout)
        yield Peer([daemon.address(url) for url in urls], daemon.cache_dir, opener, pid=daemon.pid)


@contextlib.contextmanager
def nginx(origin, names, size, workers="auto", timeout=60, max_size=None):
    servers = f"server {origin.removeprefix('http://')} max_fails=0; " * 5
    upstream = _UPSTREAM.format(servers=servers, limit=f"max_size={max_size}" if max_size else "")
    slices = _SLICES.format(size=size, milliseconds=round(timeout * 1000))
    with _folder() as folder, _nginx(folder, slices, upstream, workers) as (base, pid):
        yield _served(base, names, folder / "cache", pid)


@contextlib.contextmanager
def rclone(origin, names, streams=0, chunk="128M", timeout=60):
    with _folder() as folder:
        port = free_port()
        command = [program("rclone"), "serve", "http", ":http:", f"--http-url={origin}/", "--config="]
        command += [f"--addr=127.0.0.1:{port}", f"--cache-dir={folder / 'cache'}", f"--timeout={timeout}s"]
        command += ["--read-only", "--vfs-cache-mode=full", "--vfs-fast-fingerprint"]
        command += [f"--vfs-read-chunk-streams={streams}", f"--vfs-read-chunk-size={chunk}"]
        with listening(command, port, folder) as (base, _):
            yield _served(base, names, folder / "cache")


@contextlib.contextmanager
def fsspec(origin, names, block_size=8 * MiB, timeout=60):
    with _folder() as folder:
        urls = [f"{origin}/{name}" for name in names]
        open_stream = partial(readers.open_blockcache, folder, block_size=block_size, timeout=timeout)
        yield Peer(urls, folder, partial(readers.blockcache, folder, block_size, urls), open_stream)


CACHES = {
    OURS: ours,
    NGINX_LARGE: partial(nginx, size="1m"),
    NGINX_SMALL: partial(nginx, size="16k"),
    RCLONE: rclone,
    RCLONE_TUNED: partial(rclone, streams=32, chunk="4M"),
    FSSPEC: fsspec,
}
