"""Google Cloud Storage's JSON API and token service, as its documents describe them. Keys are `BUCKET/KEY`."""

import gzip
import json
import re
from functools import cache
from urllib.parse import unquote

from tests.support.messages import Reply
from tests.support.origin import Origin

_CALL = re.compile(r"(?:/download)?/storage/v1/b/([^/]+)/o(?:/([^/]+))?")


def _json(status, document):
    return Reply(status, {"Content-Type": "application/json"}, json.dumps(document, indent=2).encode())


def _error(status, message):
    return _json(status, {"error": {"code": status, "message": message}})


@cache
def _private_key():
    from cryptography.hazmat.primitives import serialization as forms
    from cryptography.hazmat.primitives.asymmetric import rsa

    key = rsa.generate_private_key(65537, 2048)
    return key.private_bytes(forms.Encoding.PEM, forms.PrivateFormat.PKCS8, forms.NoEncryption()).decode()


class Gcs(Origin):
    """A bucket whose name begins with `public` needs no token."""

    def __init__(self, objects=None, **options):
        super().__init__(objects, **options)
        self.tokens, self.issued, self.lifetime = set(), 0, 3600
        self.gzipped = set()
        """The keys that are stored with Content-Encoding: gzip."""
        self.hashes = {}
        """By key, the value of x-goog-hash."""
        self._generations = {}
        self.versioned = set()
        """The buckets that keep the generations that have been served."""
        self._served = {}

    def environment(self, folder=None):
        """With a folder for its file, the daemon has a service account."""
        if folder is None:
            return {"STORAGE_EMULATOR_HOST": self.base}
        account = {"type": "service_account", "project_id": "dummy-project", "client_email": "reader@example.org"}
        account |= {"private_key": _private_key(), "token_uri": f"{self.base}/token"}
        (folder / "account.json").write_text(json.dumps(account))
        return self.environment() | {"GOOGLE_APPLICATION_CREDENTIALS": folder / "account.json"}

    def generation(self, key):
        content = self.find(key)
        return self._generations.setdefault(
            (key, self.etag(key, content)), 1_700_000_000_000_000 + len(self._generations)
        )

    def reply(self, request, key=None):
        if request.raw_path == "/token":
            self.issued += 1
            self.tokens.add(token := f"dummy-token-{self.issued}")
            return _json(200, {"access_token": token, "expires_in": self.lifetime})
        if not (call := _CALL.fullmatch(request.raw_path)):
            return _error(404, "Not Found")
        bucket, name = map(unquote, call.groups(""))
        token = request.headers.get("authorization", "").removeprefix("Bearer ")
        if token and token not in self.tokens:
            return _error(401, "Invalid Credentials")
        if not token and not bucket.startswith("public"):
            return _error(401, "Anonymous caller does not have storage.objects.get access.")
        return self._media(request, f"{bucket}/{name}") if name else self._listing(bucket, request.query)

    def _media(self, request, key):
        assert request.query["alt"] == "media"
        wanted = int(request.query.get("generation", 0))
        if wanted and (self.find(key) is None or wanted != self.generation(key)):
            if key.partition("/")[0] not in self.versioned or wanted not in self._served:
                return _error(404, "No such object")
            self.objects[key := f"noncurrent/{wanted}"] = self._served[wanted]
            self._generations[key, self.etag(key, self._served[wanted])] = wanted
        if (content := self.find(key)) is None:
            return _error(404, "No such object")
        self._served[self.generation(key)] = content
        labels = {"x-goog-generation": self.generation(key), "Last-Modified": "Wed, 01 Jan 2025 00:00:00 GMT"}
        labels |= {"x-goog-hash": self.hashes.get(key)}
        labels |= {"x-goog-stored-content-encoding": "gzip" if key in self.gzipped else "identity"}
        if key in self.gzipped and "gzip" not in request.headers.get("accept-encoding", ""):
            return Reply(200, labels, gzip.decompress(content), chunked=True)
        reply = super().reply(request, key)
        # This API's ETag changes with the object's metadata too.
        reply.headers |= labels | {
            "ETag": f"C{len(self.requests)}",
            "Content-Encoding": "gzip" if key in self.gzipped else None,
        }
        return reply

    def _listing(self, bucket, query):
        prefix, delimiter, entries = query.get("prefix", ""), query.get("delimiter"), {}
        for key in (key.removeprefix(f"{bucket}/") for key in self.keys() if key.startswith(f"{bucket}/{prefix}")):
            cut = key.find(delimiter, len(prefix)) if delimiter else -1
            if key >= query.get("startOffset", ""):
                entries[key if cut < 0 else key[: cut + len(delimiter)]] = cut < 0
        names = [name for name in entries if name > bytes.fromhex(query.get("pageToken", "")).decode()]
        page = names[: min(int(query["maxResults"]), self.page_size)]
        items = [self._item(bucket, name) for name in page if entries[name]]
        found = {"items": items, "prefixes": [name for name in page if not entries[name]]}
        found["nextPageToken"] = page[-1].encode().hex() if len(page) < len(names) else None
        return _json(200, {name: value for name, value in found.items() if value})

    def _item(self, bucket, name):
        key = f"{bucket}/{name}"
        facts = {"size": str(len(self.find(key))), "generation": str(self.generation(key))}
        facts |= {"contentEncoding": "gzip"} if key in self.gzipped else {}
        return {"name": name, "updated": "2025-01-01T00:00:00.123Z", **facts}
