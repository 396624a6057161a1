"""Running a command with and without `rangefetch run --data`, and looking at what it stored."""

import json
import os
import subprocess
import sys

import boto3

from tests.support.environment import REPOSITORY
from tests.support.ports import free_port
from tests.support.programs import skip_or_fail


def obstore_site():
    """obstore is kept out of the environment itself, because litdata uses it wherever it is installed."""
    folder = os.path.join(sys.prefix, "obstore-site")
    return folder if os.path.isdir(folder) else skip_or_fail(f"obstore is not installed in {folder}")


def torchrun(ranks, script, *arguments):
    place = "--master-addr", "127.0.0.1", "--master-port", free_port()
    return [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", ranks, *place, script, *arguments]


def directly(node, command, env):
    done = subprocess.run(
        list(map(str, command)), env=node.environment | env, cwd=REPOSITORY, capture_output=True, text=True, timeout=240
    )
    assert done.returncode == 0, done.stderr[-5000:]
    return done.stdout


def under_run(node, data, command, env):
    """The command's output, and the report."""
    report = node.folder / "report.json"
    flags = [word for prefix in data for word in ("--data", prefix)]
    output = directly(
        node, [sys.executable, "-m", "rangefetch", "run", *flags, "--report", report, "--", *command], env
    )
    return output, json.loads(report.read_text())


def stored(minio, bucket, prefix=""):
    """Each object's bytes and labels, as the store itself gives them."""
    s3, found = boto3.client("s3", endpoint_url=minio.endpoint), {}
    assert "Uploads" not in s3.list_multipart_uploads(Bucket=bucket)
    for entry in s3.list_objects_v2(Bucket=bucket, Prefix=prefix)["Contents"]:
        reply = s3.get_object(Bucket=bucket, Key=entry["Key"], ChecksumMode="ENABLED")
        labels = {name: value for name, value in reply.items() if name not in ("LastModified", "ResponseMetadata")}
        found[entry["Key"].removeprefix(prefix)] = labels | {"Body": reply["Body"].read()}
    return found
