"""`store.py CLIENT BUCKET FOLDER` reads `data/CLIENT`, and stores it and a larger object under `out/CLIENT/`."""

import pickle
import subprocess
import sys
from pathlib import Path

from tests.support.programs import find

PART = 5 * 1024 * 1024
ODD = "a b+é=.txt"


def enlarged(data):
    return data * (2 * PART // len(data) + 1)


def _program(*command):
    return lambda *words: subprocess.run([*command, *map(str, words)], check=True, stdout=subprocess.PIPE).stdout


def s5cmd(bucket, source, out, folder):
    call, out = _program(find("s5cmd")), f"s3://{bucket}/{out}"
    (folder / "small").write_bytes(data := call("cat", f"s3://{bucket}/{source}"))
    (folder / "large").write_bytes(enlarged(data))
    call("cp", "--content-type", "text/x-small", "--metadata", "step=1", folder / "small", f"{out}/{ODD}")
    call("cp", "--part-size", 5, "--metadata", "step=2", folder / "large", f"{out}/large")
    call("cp", folder / "small", f"{out}/temporary")
    call("mv", f"{out}/temporary", f"{out}/moved")


def rclone(bucket, source, out, folder):
    (folder / "rclone.conf").write_text("[store]\ntype = s3\nprovider = AWS\nenv_auth = true\n")
    call, out = _program(find("rclone"), "--config", folder / "rclone.conf", "--retries=1"), f"store:{bucket}/{out}"
    call("copyto", f"store:{bucket}/{source}", folder / "small")
    (folder / "large").write_bytes(enlarged((folder / "small").read_bytes()))
    labels = "--metadata", "--metadata-set", "content-type=text/x-small", "--metadata-set", "step=1"
    call("copyto", *labels, folder / "small", f"{out}/{ODD}")
    call("copyto", "--s3-upload-cutoff=5M", folder / "large", f"{out}/large")
    call("copyto", folder / "small", f"{out}/temporary")
    call("moveto", f"{out}/temporary", f"{out}/moved")


def pyarrow(bucket, source, out, folder):
    from pyarrow.fs import FileSystem

    fs, out = FileSystem.from_uri(f"s3://{bucket}/{out}")
    data = fs.open_input_file(f"{bucket}/{source}").read()
    for name, content in {ODD: data, "large": enlarged(data), "temporary": data}.items():
        with fs.open_output_stream(f"{out}/{name}", metadata={"Content-Type": "text/x-small"}) as stream:
            stream.write(content)
    fs.move(f"{out}/temporary", f"{out}/moved")


def obstore(bucket, source, out, folder):
    from obstore.store import from_url

    store = pickle.loads(pickle.dumps(from_url(f"s3://{bucket}")))
    data = bytes(store.get(source).bytes())
    store.put(f"{out}/{ODD}", data, attributes={"Content-Type": "text/x-small", "step": "1"}, mode="create")
    store.put(f"{out}/large", enlarged(data), attributes={"step": "2"}, chunk_size=PART)
    store.put(f"{out}/temporary", data)
    store.rename(f"{out}/temporary", f"{out}/moved")


def s3torchconnector(bucket, source, out, folder):
    from s3torchconnector import S3Checkpoint, S3MapDataset
    from s3torchconnector.dcp import S3FileSystem

    data = S3MapDataset.from_prefix(f"s3://{bucket}/{source}", region="us-east-1")[0].read()
    for name, content in {ODD: data, "large": enlarged(data), "temporary": data}.items():
        with S3Checkpoint("us-east-1").writer(f"s3://{bucket}/{out}/{name}") as writer:
            writer.write(content)
    S3FileSystem("us-east-1").rename(f"s3://{bucket}/{out}/temporary", f"s3://{bucket}/{out}/moved")


if __name__ == "__main__":
    client, bucket, folder = sys.argv[1:]
    globals()[client](bucket, f"data/{client}", f"out/{client}", Path(folder))
