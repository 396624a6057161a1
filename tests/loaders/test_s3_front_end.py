"""Each S3 client lists a bucket and a folder through /s3, and reads what it found."""

import json
import random
import subprocess
import sys
from pathlib import Path

import boto3
import pyarrow.fs
import pytest
import s3fs

from tests.loaders.processes import run
from tests.support import s3
from tests.support.environment import clean_environment
from tests.support.programs import require

NAMES = ["a b+c.bin", "é/日本.bin", "100%25.bin", "q&x=1#z.bin", "<t>'.bin", *(f"deep/er/{n}" for n in range(9))]
FILES = {name: random.Random(name).randbytes(3000) for name in NAMES} | {
    "empty": b"",
    "large": random.Random(0).randbytes(9 << 20),
}


def boto3_resource(endpoint, bucket, _):
    objects = boto3.Session().resource("s3", endpoint_url=endpoint).Bucket(bucket).objects
    return {one.key: one.get()["Body"].read() for one in objects.filter(Prefix="set/").page_size(4)}


def with_s3fs(endpoint, bucket, _):
    system = s3fs.S3FileSystem(endpoint_url=endpoint, skip_instance_cache=True)
    return {path.partition("/")[2]: system.open(path).read() for path in system.find(f"{bucket}/set")}


def with_pyarrow(endpoint, bucket, _):
    system = pyarrow.fs.S3FileSystem(endpoint_override=endpoint, region=s3.REGION, anonymous=True)
    assert system.get_file_info(f"{bucket}/set/deep").type == pyarrow.fs.FileType.Directory
    found = system.get_file_info(pyarrow.fs.FileSelector(f"{bucket}/set", recursive=True))
    return {one.path.partition("/")[2]: system.open_input_file(one.path).read() for one in found if one.is_file}


def _obstore(endpoint, bucket):
    sys.path.insert(0, str(Path(sys.prefix, "obstore-site")))
    from obstore.store import S3Store

    store = S3Store(bucket, endpoint=endpoint, client_options={"allow_http": True})
    found = [one for page in store.list("set") for one in page]
    return {one["path"]: bytes(store.get(one["path"], options={"if_match": one["e_tag"]}).bytes()) for one in found}


def with_obstore(endpoint, bucket, _):
    return run(_obstore, endpoint, bucket)


def _torch_connector(endpoint, bucket):
    from s3torchconnector import S3ClientConfig, S3MapDataset

    options = {"region": s3.REGION, "endpoint": endpoint, "s3client_config": S3ClientConfig(force_path_style=True)}
    dataset = S3MapDataset.from_prefix(f"s3://{bucket}/set/", **options)
    return {dataset[number].key: dataset[number].read() for number in range(len(dataset))}


def with_s3torchconnector(endpoint, bucket, _):
    return run(_torch_connector, endpoint, bucket)


def _copied(command, folder, env=None):
    done = subprocess.run(command, env=clean_environment(folder, env), capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr
    return {str(path.relative_to(folder)): path.read_bytes() for path in (folder / "set").rglob("*") if path.is_file()}


def with_rclone(endpoint, bucket, folder):
    remote = f":s3,provider=Other,endpoint={json.dumps(endpoint)},list_chunk=4:{bucket}/set"
    return _copied([require("rclone"), "copy", "--config", "", "--retries", "1", remote, folder / "set"], folder)


def with_s5cmd(endpoint, bucket, folder):
    return _copied(
        [require("s5cmd"), "--endpoint-url", endpoint, "cp", f"s3://{bucket}/set/*", f"{folder}/set/"], folder
    )


@pytest.mark.parametrize("bucket", ["data", "nfs"])
@pytest.mark.parametrize(
    "client", [boto3_resource, with_s3fs, with_pyarrow, with_obstore, with_s3torchconnector, with_rclone, with_s5cmd]
)
def test_odd_keys_and_an_empty_object(client, bucket, start_origin, start_daemon, tmp_path):
    for name, content in FILES.items():
        (path := tmp_path / "stored/data/set" / name).parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
    store = start_origin(folder=tmp_path / "stored", s3=True)
    store.page_size = 5
    flags = "--allow", "s3://data", "--source", f"nfs={(tmp_path / 'stored/data').as_uri()}"
    found = client(f"{start_daemon(*flags, env=store.aws_environment).base}/s3", bucket, tmp_path)
    assert sorted(found) == sorted(f"set/{name}" for name in FILES)
    assert all(found[f"set/{name}"] == content for name, content in FILES.items())
