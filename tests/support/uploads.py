"""S3 clients for a run's endpoint or a store's, and the forms of upload that botocore does not send over plain HTTP."""

import base64
import hashlib
import hmac
import http.client
import time
import zlib
from urllib.parse import urlsplit

import botocore.config
import botocore.session

from tests.support import s3

UNSIGNED_TRAILER = "STREAMING-UNSIGNED-PAYLOAD-TRAILER"
SIGNED = "STREAMING-AWS4-HMAC-SHA256-PAYLOAD"
SIGNED_TRAILER = f"{SIGNED}-TRAILER"


def client(endpoint, access_key=s3.ACCESS_KEY, **config):
    """It never retries."""
    config = botocore.config.Config(retries={"total_max_attempts": 1}, **config)
    keys = {"aws_access_key_id": access_key, "aws_secret_access_key": s3.SECRET_KEY}
    return botocore.session.Session().create_client("s3", s3.REGION, endpoint_url=endpoint, config=config, **keys)


def crc32(data):
    return base64.b64encode(zlib.crc32(data).to_bytes(4, "big")).decode()


class Upload:
    """One PUT, written from S3's documents. `frames` is its body, which a test may damage or send in part."""

    def __init__(self, endpoint, path, data, payload="UNSIGNED-PAYLOAD", headers=None, chunk=65536):
        self._url = url = urlsplit(f"{endpoint}/{path}")
        self._stamp = time.strftime("%Y%m%dT%H%M%SZ", time.gmtime())
        self._scope = f"{self._stamp[:8]}/{s3.REGION}/s3/aws4_request"
        signed = {"host": url.netloc, "x-amz-content-sha256": payload, "x-amz-date": self._stamp} | (headers or {})
        if payload.startswith("STREAMING"):
            signed |= {"content-encoding": "aws-chunked", "x-amz-decoded-content-length": str(len(data))}
        if payload.endswith("TRAILER"):
            signed["x-amz-trailer"] = "x-amz-checksum-crc32"
        self._last = s3.signature(s3.SECRET_KEY, self._scope, self._stamp, "PUT", url.path, signed, payload)
        fields = f"Credential={s3.ACCESS_KEY}/{self._scope}, SignedHeaders={';'.join(sorted(signed))}"
        self.headers = signed | {"authorization": f"AWS4-HMAC-SHA256 {fields}, Signature={self._last}"}
        pieces = [data[at : at + chunk] for at in range(0, len(data), chunk)]
        self.frames = list(self._framed(pieces, payload, crc32(data))) if payload.startswith("STREAMING") else pieces
        self.headers["content-length"] = str(sum(map(len, self.frames)))

    def _framed(self, pieces, payload, checksum):
        for piece in [*pieces, b""]:
            digests = f"{hashlib.sha256().hexdigest()}\n{hashlib.sha256(piece).hexdigest()}"
            mark = f";chunk-signature={self._sign('PAYLOAD', digests)}" if payload.startswith(SIGNED) else ""
            yield f"{len(piece):x}{mark}\r\n".encode() + (piece and piece + b"\r\n")
        trailer = f"x-amz-checksum-crc32:{checksum}"
        if payload == SIGNED_TRAILER:
            mark = self._sign("TRAILER", hashlib.sha256(f"{trailer}\n".encode()).hexdigest())
            trailer += f"\r\nx-amz-trailer-signature:{mark}"
        yield f"{trailer}\r\n\r\n".encode() if payload.endswith("TRAILER") else b"\r\n"

    def _sign(self, kind, digests):
        key = f"AWS4{s3.SECRET_KEY}".encode()
        text = f"AWS4-HMAC-SHA256-{kind}\n{self._stamp}\n{self._scope}\n{self._last}\n{digests}"
        for step in [*self._scope.split("/"), text]:
            key = hmac.digest(key, step.encode(), "sha256")
        self._last = key.hex()
        return self._last

    def in_http_chunks(self):
        """As botocore sends a trailer over TLS."""
        del self.headers["content-length"]
        self.headers["transfer-encoding"] = "chunked"
        self.frames = [b"%x\r\n%b\r\n" % (len(frame), frame) for frame in [*self.frames, b""]]
        return self

    def begin(self, frames=0):
        """Send the head and so many frames."""
        self.connection = http.client.HTTPConnection(self._url.netloc, timeout=60)
        self.connection.putrequest("PUT", self._url.path, skip_host=True, skip_accept_encoding=True)
        for name, value in self.headers.items():
            self.connection.putheader(name, value)
        self.connection.endheaders()
        self._sent = len(self.frames[:frames])
        self.connection.send(self.frames[:frames])
        return self

    def finish(self):
        """The reply's status and body."""
        try:
            self.connection.send(self.frames[self._sent :])
            reply = self.connection.getresponse()
            return reply.status, reply.read()
        finally:
            self.connection.close()

    def send(self):
        return self.begin().finish()
