"""A real MinIO server, by default on loopback, with the test keys."""

import http.client
import subprocess
from pathlib import Path
from urllib.parse import quote

from tests.support import s3
from tests.support.environment import clean_environment
from tests.support.ports import free_port
from tests.support.waiting import wait_until


class Minio:
    def __init__(self, program, folder, address="127.0.0.1"):
        self.program, self.folder = program, Path(folder)
        self.host = f"{address}:{free_port()}"
        self.endpoint = f"http://{self.host}"
        self.aws_environment = s3.environment(self.endpoint)
        self._buckets = set()

    def __enter__(self):
        keys = {"MINIO_ROOT_USER": s3.ACCESS_KEY, "MINIO_ROOT_PASSWORD": s3.SECRET_KEY, "HOME": self.folder}
        log = self.folder / "minio.log"
        with log.open("wb") as output:
            self.process = subprocess.Popen(
                [self.program, "server", "--quiet", "--address", self.host, self.folder / "data"],
                env=clean_environment(self.folder, keys),
                stdout=output,
                stderr=output,
            )

        def ready():
            assert self.process.poll() is None, f"MinIO exited:\n{log.read_text()}"
            try:
                return self.request("GET", "/")[0] == 200
            except OSError:
                return False

        try:
            wait_until(ready, "MinIO to start", timeout=120, interval=0.1)
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()

    def request(self, method, target, body=b""):
        """The status and body of a signed request."""
        connection = http.client.HTTPConnection(self.host, timeout=60)
        try:
            connection.request(method, target, body, s3.sign(method, self.host, target, body))
            response = connection.getresponse()
            return response.status, response.read()
        finally:
            connection.close()

    def put(self, bucket, key, content):
        """Store an object, making its bucket if need be, and return its URL."""
        if bucket not in self._buckets:
            status, body = self.request("PUT", f"/{bucket}")
            assert status in (200, 409), body
            self._buckets.add(bucket)
        status, body = self.request("PUT", f"/{bucket}/{quote(key)}", bytes(content[:]))
        assert status == 200, body
        return f"s3://{bucket}/{key}"
