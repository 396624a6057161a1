"""Every kind of store behind one face, for the contract test. Each is a context manager of a `Backend`."""

import json
import sys
from collections.abc import Callable
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from urllib.parse import quote

import botocore.session

from tests.support import emulators, faults, s3
from tests.support.checksums import checksum
from tests.support.emulators import Relay
from tests.support.gcs import Gcs
from tests.support.hub import Hub

PART = 5 << 20
INSTALLED = {"PYTHONPATH": f"{Path(__file__).parent / 'installed'}"}

_SHORT_PREAD = """
import os, runpy
whole, flag = os.pread, {flag!r}

def pread(file, count, offset):
    if os.path.exists(flag) and os.readlink(f"/proc/self/fd/{{file}}").startswith({folder!r}):
        os.unlink(flag)
        count = 100
    return whole(file, count, offset)

os.pread = pread
runpy.run_module("rangefetch", run_name="__main__")
"""


@dataclass
class Backend:
    root: str
    """The URL under which `put` stores."""
    put: Callable
    cut: Callable
    """Makes the next reply short. Its result says whether that has happened."""
    expire: Callable | None
    """Makes the credentials in use invalid, and newer ones available. Its result says whether any were refused."""
    daemon: dict = field(default_factory=dict)
    """Options for `Daemon`."""
    source: str = ""
    """The source that it needs, as TOML."""
    versioned: bool = True
    wire: object = None
    """The origin through which its bytes pass."""
    checksums: dict = field(default_factory=dict)
    """For each kind of checksum that it keeps, a `put` that stores with it."""

    def url(self, key):
        return self.root + (quote(key, safe="/:@=,") if self.source else key)


def _once(origin, fault, applies=lambda request: "range" in request.headers):
    def switch_on():
        met = []

        def first(request, reply):
            if applies(request) and not met:
                met.append(request)
                return fault(request, reply)

        origin.fault = first
        return lambda: bool(met)

    return switch_on


def _s3_checksums(minio, bucket):
    """MinIO confirms each before it stores anything."""
    client = botocore.session.Session().create_client("s3", s3.REGION, endpoint_url=minio.endpoint)

    def whole(name, key, data):
        client.put_object(Bucket=bucket, Key=key, Body=data, **{f"Checksum{name.upper()}": checksum(name, data)})

    def in_parts(name, kind, key, data):
        place, field = {"Bucket": bucket, "Key": key}, f"Checksum{name.upper()}"
        upload = client.create_multipart_upload(**place, ChecksumAlgorithm=name.upper(), ChecksumType=kind)
        place["UploadId"], parts = upload["UploadId"], []
        for number, at in enumerate(range(0, len(data), PART), 1):
            part = {"PartNumber": number, field: checksum(name, data[at : at + PART])}
            parts.append(part | {"ETag": client.upload_part(**place, **part, Body=data[at : at + PART])["ETag"]})
        client.complete_multipart_upload(**place, MultipartUpload={"Parts": parts}, ChecksumType=kind)

    puts = {name: partial(whole, name) for name in ("crc32", "crc32c", "crc64nvme", "sha1", "sha256")}
    puts |= {f"{name} of parts": partial(in_parts, name, "COMPOSITE") for name in ("crc32", "sha256")}
    return puts | {"crc64nvme across parts": partial(in_parts, "crc64nvme", "FULL_OBJECT")}


def _refused(origin):
    origin.clear_log()
    return lambda: any(request.status in (400, 401, 403) for request in origin.requests)


@contextmanager
def _minio_relay(minio, folder):
    """The relay refuses all but the newest of MinIO's own temporary credentials."""
    sts = botocore.session.Session().create_client("sts", s3.REGION, endpoint_url=minio.endpoint)
    with Relay(int(minio.host.partition(":")[2])) as relay:

        def rotate():
            keys = sts.assume_role(RoleArn="arn:minio:iam:::role/any", RoleSessionName="test")["Credentials"]
            lines = f"aws_access_key_id = {keys['AccessKeyId']}\naws_secret_access_key = {keys['SecretAccessKey']}\n"
            lines += f"aws_session_token = {keys['SessionToken']}\n"
            (folder / "credentials").write_text(f"[default]\n{lines}[other]\n{lines}")
            old = lambda request: s3.claims(request).get("Key") != keys["AccessKeyId"]  # noqa: E731
            relay.fault = faults.when(old, faults.s3_error(400, "ExpiredToken"))
            return _refused(relay)

        rotate()
        env = {
            "AWS_ACCESS_KEY_ID": None,
            "AWS_SECRET_ACCESS_KEY": None,
            "AWS_SHARED_CREDENTIALS_FILE": folder / "credentials",
        }
        yield relay, rotate, env


@contextmanager
def minio_s3(folder, request):
    minio = request.getfixturevalue("minio")
    with _minio_relay(minio, folder) as (relay, rotate, env):
        options = {"env": env | {"AWS_ENDPOINT_URL": relay.base}}
        put = lambda key, data: minio.put("contract", key, data)  # noqa: E731
        yield Backend(
            "s3://contract/",
            put,
            _once(relay, faults.cut(100)),
            rotate,
            options,
            wire=relay,
            checksums=_s3_checksums(minio, "contract"),
        )


@contextmanager
def minio_as_r2(folder, request):
    minio = request.getfixturevalue("minio")
    with _minio_relay(minio, folder) as (relay, rotate, env):
        (folder / "config").write_text(f"[profile other]\nendpoint_url = {relay.base}\n")
        options = {
            "env": env
            | {"AWS_ENDPOINT_URL": None, "AWS_CONFIG_FILE": folder / "config", "https_proxy": "http://127.0.0.1:1"}
        }
        put = lambda key, data: minio.put("elsewhere", key, data)  # noqa: E731
        source = '[sources.r2]\nurl = "s3://"\nprofile = "other"\n'
        yield Backend(
            "r2://elsewhere/",
            put,
            _once(relay, faults.cut(100)),
            rotate,
            options,
            source,
            wire=relay,
            checksums={"crc32": _s3_checksums(minio, "elsewhere")["crc32"]},
        )


@contextmanager
def gcs_mock(folder, request):
    with Gcs() as gcs:

        def expire():
            gcs.tokens.clear()
            return _refused(gcs)

        put = lambda key, data: gcs.add(f"contract/{key}", data)  # noqa: E731

        def with_hash(name, key, data):
            put(key, data)
            gcs.hashes[f"contract/{key}"] = f"{name}={checksum(name, data)}"

        checksums = {name: partial(with_hash, name) for name in ("crc32c", "md5")}
        yield Backend(
            "gs://contract/",
            put,
            _once(gcs, faults.cut(100)),
            expire,
            {"env": gcs.environment(folder)},
            wire=gcs,
            checksums=checksums,
        )


@contextmanager
def gcs_emulator(folder, request):
    with emulators.gcs_emulator(folder, "contract") as port, Relay(port) as relay:

        def put(key, data):
            described = b"Content-Type: application/json\r\n\r\n" + json.dumps({"name": key}).encode()
            parts = (described, b"Content-Type: application/octet-stream\r\n\r\n" + data)
            body = b"".join(b"--boundary\r\n%b\r\n" % part for part in parts) + b"--boundary--"
            target = "/upload/storage/v1/b/contract/o?uploadType=multipart"
            kind = {"Content-Type": 'multipart/related; boundary="boundary"'}
            assert emulators.exchange(port, "POST", target, body, kind).status == 200

        options = {"env": {"STORAGE_EMULATOR_HOST": relay.base}}
        yield Backend("gs://contract/", put, _once(relay, faults.cut(100)), None, options, versioned=False)


@contextmanager
def azurite(folder, request):
    from azure.storage.blob import ContainerClient

    with emulators.azurite(folder) as port, Relay(port) as relay:
        container = ContainerClient.from_connection_string(emulators.connection_string(port), "contract")
        container.create_container()

        def expire():
            old = relay.requests[-1].query["sig"]
            relay.fault = faults.when(
                lambda request: request.query["sig"] == old, faults.s3_error(403, "AuthenticationFailed")
            )
            return _refused(relay)

        options = {"env": {"AZURE_STORAGE_CONNECTION_STRING": emulators.connection_string(relay.port)}}
        put = lambda key, data: container.upload_blob(key, data, overwrite=True)  # noqa: E731
        with container:
            yield Backend(
                "az://contract/",
                put,
                _once(relay, faults.cut(100)),
                expire,
                options,
                wire=relay,
                checksums={"md5": put},
            )


@contextmanager
def hub(folder, request):
    with Hub() as hub:

        def expire():
            hub.token += "x"
            hub.generation += 1
            (folder / "token").write_text(hub.token)
            return _refused(hub.cdn)

        expire()
        hub.page_size = 4
        put = lambda key, data: hub.commit("datasets/org/gated", {key: data})  # noqa: E731
        options = {"env": hub.environment | {"HF_TOKEN_PATH": folder / "token"}}
        yield Backend(
            "hf://datasets/org/gated/",
            put,
            _once(hub.cdn, faults.cut(100)),
            expire,
            options,
            wire=hub.cdn,
            checksums={"sha256": put},
        )


def _files(folder):
    (root := folder / "files").mkdir()

    def put(key, data):
        (root / key).parent.mkdir(parents=True, exist_ok=True)
        (root / key).write_bytes(data)

    def cut():
        (folder / "cut").touch()
        return lambda: not (folder / "cut").exists()

    return root, put, cut


@contextmanager
def local_folder(folder, request):
    root, put, cut = _files(folder)
    launcher = ("-c", _SHORT_PREAD.format(flag=str(folder / "cut"), folder=str(root)))
    source = f"[sources.nfs]\nurl = {json.dumps(root.as_uri())}\n"
    yield Backend("nfs://", put, cut, None, {"launcher": launcher} if sys.platform == "linux" else {}, source)


@contextmanager
def fsspec_protocol(folder, request):
    root, put, cut = _files(folder)
    (session := folder / "session").write_text("0")

    def expire():
        session.write_text(session.read_text() + "0")
        return lambda: True

    source = f'[sources.other]\nurl = "flaky://{root}"\noptions = {{ control = "{folder}" }}\n'
    yield Backend("other://", put, cut, expire, {"env": INSTALLED, "fork": False}, source)


ALL = (minio_s3, minio_as_r2, gcs_mock, gcs_emulator, azurite, hub, local_folder, fsspec_protocol)
