"""A checkpoint's multipart upload to MinIO, through a run and directly. One run gives the speed and the CPU."""

import contextlib
import functools
import os
import resource
import subprocess
import tempfile
import time

from benchmarks import machine, prefetch
from benchmarks.peers import OURS
from benchmarks.prefetch import Cost
from benchmarks.processes import cpu_used, program
from benchmarks.shards import Failed, GiB, scaled, written
from benchmarks.trials import interleave
from tests.support import uploads
from tests.support.minio import Minio
from tests.support.node import Node

DIRECT = "direct"
_ROUNDS = 9


def _upload(shards, store, environment, daemon, etags, _):
    os.sync()
    machine.prepare_free_memory(shards.size)
    command = [program("s5cmd"), "cp", shards.paths[0], "s3://bench/checkpoint"]
    with cpu_used(daemon) as used:
        before, start = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        done = subprocess.run(command, env=environment, capture_output=True, text=True)
        seconds, after = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_CHILDREN)
    if done.returncode:
        raise Failed(done.stderr[-1000:])
    etags.add(store.head_object(Bucket="bench", Key="checkpoint")["ETag"])
    if len(etags) > 1:
        raise Failed("the stored object differs from that of another upload")
    store.delete_object(Bucket="bench", Key="checkpoint")
    return Cost(seconds, [after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime, *used.values()])


@functools.cache
def _costs(scale):
    with contextlib.ExitStack() as stack:
        shards = stack.enter_context(written(1, scaled(GiB, scale)))
        minio = stack.enter_context(Minio(program("minio"), stack.enter_context(tempfile.TemporaryDirectory())))
        minio.put("bench", "data/primer", b"primer")
        node = stack.enter_context(contextlib.closing(Node()))
        node.env |= minio.aws_environment | {"S3_ENDPOINT_URL": minio.endpoint}
        run = node.hold("--data", "s3://bench/data/")
        uploads.client(run.env["S3_ENDPOINT_URL"]).put_object(Bucket="bench", Key="primer", Body=b"primer")
        store, etags = uploads.client(minio.endpoint), set()
        trials = {
            name: functools.partial(_upload, shards, store, environment, node.daemon_pid(), etags)
            for name, environment in ((OURS, run.env), (DIRECT, node.environment))
        }
        return shards.size, interleave(trials, _ROUNDS)


speed, cpu = (functools.partial(figure, costs_at=_costs) for figure in (prefetch.speed, prefetch.cpu))
