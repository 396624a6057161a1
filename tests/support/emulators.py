"""Azurite and gcp-storage-emulator on loopback, and a relay that puts faults in front of any server."""

import base64
import http.client
import subprocess
from contextlib import closing, contextmanager

from tests.support.environment import clean_environment
from tests.support.messages import Reply
from tests.support.origin import Origin
from tests.support.ports import free_port
from tests.support.programs import require
from tests.support.waiting import wait_until

AZURE_ACCOUNT = "rangefetchtest"
AZURE_KEY = base64.b64encode(b"a dummy key for the tests").decode()
_FRAMING = ("content-length", "transfer-encoding", "connection", "keep-alive")


def exchange(port, method, target, body=None, headers=None):
    with closing(http.client.HTTPConnection("127.0.0.1", port, timeout=60)) as connection:
        connection.request(method, target, body, headers or {})
        response = connection.getresponse()
        kept = {name: value for name, value in response.getheaders() if name.lower() not in _FRAMING}
        kept |= {"Content-Length": response.getheader("Content-Length")} if method == "HEAD" else {}
        return Reply(response.status, kept, response.read())


class Relay(Origin):
    """Its correct reply is that of the server at `upstream`, a port."""

    def __init__(self, upstream):
        super().__init__()
        self.upstream = upstream

    def reply(self, request, key=None):
        return exchange(self.upstream, request.method, request.target, request.body or None, request.headers)


@contextmanager
def _serving(command, port, folder, env=None):
    with (folder / "server.log").open("wb") as log:
        process = subprocess.Popen(command, cwd=folder, env=clean_environment(folder, env), stdout=log, stderr=log)

    def ready():
        assert process.poll() is None, (folder / "server.log").read_text()
        try:
            return exchange(port, "GET", "/")
        except OSError:
            return False

    try:
        wait_until(ready, f"{command[0]} to start", timeout=120, interval=0.1)
        yield port
    finally:
        process.kill()
        process.wait()


def azurite(folder):
    """A context whose value is the port."""
    port, flags = free_port(), ["--inMemoryPersistence", "--disableTelemetry", "--skipApiVersionCheck", "--silent"]
    command = [require("azurite-blob"), "--blobHost", "127.0.0.1", "--blobPort", str(port), *flags]
    return _serving(command, port, folder, {"AZURITE_ACCOUNTS": f"{AZURE_ACCOUNT}:{AZURE_KEY}"})


def connection_string(port, key=AZURE_KEY):
    secret = f"AccountKey={key};" if key else ""
    return f"AccountName={AZURE_ACCOUNT};{secret}BlobEndpoint=http://127.0.0.1:{port}/{AZURE_ACCOUNT};"


def gcs_emulator(folder, bucket):
    """A context whose value is the port."""
    port = free_port()
    flags = ["--host", "127.0.0.1", "--port", str(port), "--in-memory", "--default-bucket", bucket]
    return _serving([require("gcp-storage-emulator"), "start", *flags], port, folder)
