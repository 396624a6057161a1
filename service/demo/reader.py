"""The demo's reader: puts a shard in MinIO, then reads it and the faulty origin's, and checks every byte."""

import argparse
import itertools
import json
import os
import random
import time

import botocore.config
import botocore.session

import rangefetch

SHARD = random.Random(0).randbytes(8 * 2**20)  # What examples/flaky_origin.py serves, too.
LENGTH = 16384
READS_AN_EPOCH = 60


def fill_minio(endpoint):
    s3 = botocore.session.Session().create_client(
        "s3",
        "us-east-1",
        endpoint_url=endpoint,
        aws_access_key_id=os.environ["MINIO_ROOT_USER"],
        aws_secret_access_key=os.environ["MINIO_ROOT_PASSWORD"],
        config=botocore.config.Config(retries={"max_attempts": 8}),
    )
    if not any(bucket["Name"] == "demo" for bucket in s3.list_buckets()["Buckets"]):
        s3.create_bucket(Bucket="demo")
    public = {
        "Effect": "Allow",
        "Principal": "*",
        "Action": "s3:GetObject",
        "Resource": "arn:aws:s3:::demo/*",
    }
    s3.put_bucket_policy(Bucket="demo", Policy=json.dumps({"Version": "2012-10-17", "Statement": [public]}))
    s3.put_object(Bucket="demo", Key="tokens.npy", Body=SHARD)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minio", required=True, metavar="URL")
    fill_minio(parser.parse_args().minio)
    for epoch in itertools.count():
        # A new query is a new object to the cache, so the misses, and with them the faults, never dry up.
        urls = [f"flaky://tokens.npy?epoch={epoch}-{os.urandom(4).hex()}", "minio://tokens.npy"]
        with rangefetch.Client() as client:
            for number in range(READS_AN_EPOCH):
                url, offset = urls[number % 2], random.randrange(len(SHARD) // LENGTH) * LENGTH
                if client.read(url, offset, LENGTH) != SHARD[offset : offset + LENGTH]:
                    raise SystemExit(f"{url} gave wrong bytes at {offset}")
                time.sleep(0.1)
        print(f"epoch {epoch}: {READS_AN_EPOCH} reads, every byte right", flush=True)


if __name__ == "__main__":
    main()
