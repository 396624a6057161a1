"""`torchrun train.py BUCKET STEPS` trains until it has done that many steps, from the latest checkpoint if any."""

import json
import sys

import boto3
import s3fs
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from s3torchconnector.dcp import S3StorageReader, S3StorageWriter
from torch.distributed.checkpoint._fsspec_filesystem import FsspecReader, FsspecWriter

BATCH = 4096
bucket, steps = sys.argv[1], int(sys.argv[2])
dist.init_process_group("gloo")
rank, s3, fs = dist.get_rank(), boto3.client("s3"), s3fs.S3FileSystem()
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Embedding(256, 8), torch.nn.Linear(8, 256))
parallel, optimizer = torch.nn.parallel.DistributedDataParallel(model), torch.optim.SGD(model.parameters(), 0.5)


def latest():
    try:
        return int(s3.get_object(Bucket=bucket, Key="tokens/latest")["Body"].read())
    except s3.exceptions.NoSuchKey:
        return 0


def batch(step):
    key, start = f"tokens/part-{rank}.bin", step * BATCH
    if step % 2:
        return fs.cat_file(f"{bucket}/{key}", start=start, end=start + BATCH)
    return s3.get_object(Bucket=bucket, Key=key, Range=f"bytes={start}-{start + BATCH - 1}")["Body"].read()


def save(step):
    folder = f"s3://{bucket}/checkpoints/{step}"
    dcp.save(model[0].state_dict(), storage_writer=FsspecWriter(f"{folder}/fsspec"))
    dcp.save(model[1].state_dict(), storage_writer=S3StorageWriter("us-east-1", f"{folder}/connector"))
    fs.pipe_file(f"{folder}/losses-{rank}.json", json.dumps(losses).encode())
    if rank == 0:
        s3.put_object(Bucket=bucket, Key="tokens/latest", Body=b"%d" % step, ContentType="text/plain")
    dist.barrier()
    assert latest() == step


if first := latest():
    saved = f"s3://{bucket}/checkpoints/{first}"
    dcp.load(model[0].state_dict(), storage_reader=FsspecReader(f"{saved}/fsspec"))
    dcp.load(model[1].state_dict(), storage_reader=S3StorageReader("us-east-1", f"{saved}/connector"))
losses = []
for step in range(first, steps):
    tokens = torch.tensor(list(batch(step)))
    loss = torch.nn.functional.cross_entropy(parallel(tokens[:-1]), tokens[1:])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    losses = [*losses[-1:], loss.item()]
    if step % 2:
        save(step + 1)
dist.destroy_process_group()
