"""The ways to read. Each takes a list of addresses and returns `read(index, offset, length)`."""

import functools
import http.client
import importlib
import os
import resource
import sys
import threading
from pathlib import Path
from urllib.parse import urlsplit

import aiohttp
import obstore.store
import requests
from fsspec.implementations.cached import CachingFileSystem
from fsspec.implementations.http import HTTPFileSystem


def pread(paths):
    descriptors = [os.open(path, os.O_RDONLY) for path in paths]
    return lambda index, offset, length: os.pread(descriptors[index], length, offset)


def open_seek_read(paths):
    def read(index, offset, length):
        with open(paths[index], "rb") as file:
            file.seek(offset)
            return file.read(length)

    return read


def client(socket, urls, checkout=None):
    """With `checkout`, this process takes that checkout's package in place of its own."""
    if checkout:
        for name in [name for name in sys.modules if name.partition(".")[0] == "rangefetch"]:
            del sys.modules[name]
        sys.path.insert(0, str(checkout))
    read = importlib.import_module("rangefetch").Client(socket).read
    return lambda index, offset, length: read(urls[index], offset, length)


def obstore_s3(variables, bucket, keys, *, awaited):
    """Signed requests to the endpoint that `variables` name. With `awaited`, a read returns an awaitable."""
    store = obstore.store.S3Store(
        bucket,
        endpoint=variables["AWS_ENDPOINT_URL"],
        region=variables["AWS_DEFAULT_REGION"],
        access_key_id=variables["AWS_ACCESS_KEY_ID"],
        secret_access_key=variables["AWS_SECRET_ACCESS_KEY"],
        client_options={"root_certificate": Path(variables["AWS_CA_BUNDLE"]).read_bytes()},
    )
    get = obstore.get_range_async if awaited else obstore.get_range
    return lambda index, offset, length: get(store, keys[index], start=offset, length=length)


def with_few_descriptors(opener):
    """Under the soft limit that many shells have."""
    resource.setrlimit(resource.RLIMIT_NOFILE, (1024, resource.getrlimit(resource.RLIMIT_NOFILE)[1]))
    return opener()


def connect(url, timeout=60):
    return http.client.HTTPConnection(urlsplit(url).netloc, timeout=timeout)


def keep_alive(urls, timeout=60):
    """`http.client`, with one connection for each thread."""
    routes, local = [urlsplit(url).path for url in urls], threading.local()

    def read(index, offset, length):
        if not hasattr(local, "connection"):
            local.connection = connect(urls[0], timeout)
        wanted = {"Range": f"bytes={offset}-{offset + length - 1}"}
        local.connection.request("GET", routes[index], headers=wanted)
        response = local.connection.getresponse()
        body = response.read()
        if response.status != 206:
            raise OSError(f"{urls[index]} answered {response.status}, not 206")
        return body

    return read


def requests_get(urls):
    def read(index, offset, length):
        response = requests.get(urls[index], headers={"Range": f"bytes={offset}-{offset + length - 1}"})
        response.raise_for_status()
        return response.content

    return read


def open_blockcache(folder, url, block_size, timeout=60):
    origin = HTTPFileSystem(client_kwargs={"timeout": aiohttp.ClientTimeout(sock_read=timeout)})
    # A folder for each object, because threads cannot share fsspec's metadata file.
    storage = os.path.join(folder, url.rpartition("/")[2])
    cache = CachingFileSystem(fs=origin, cache_storage=storage, skip_instance_cache=True)
    return cache.open(url, "rb", block_size=block_size)


def blockcache(folder, block_size, urls):
    """Files stay open, which is fsspec at its fastest."""
    opened = functools.cache(lambda index: open_blockcache(folder, urls[index], block_size))

    def read(index, offset, length):
        file = opened(index)
        file.seek(offset)
        return file.read(length)

    return read
