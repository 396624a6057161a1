"""A Hugging Face hub and its CDN, which the real `huggingface_hub` and `datasets` accept.

Large files redirect to a signed CDN URL, which is bound to the Range that it was resolved with. Small files redirect
within the hub. A repository whose name begins with `gated` needs the token for every file but its README, and for the
hashes in its listing. One that begins with `private` needs it for everything.
"""

import hashlib
import json
import re
from contextlib import ExitStack
from functools import cache
from urllib.parse import parse_qs, quote, unquote, urlencode

from tests.support.messages import Reply
from tests.support.origin import Origin

TOKEN = "hf_marker0123456789"
REFRESH_TOKEN = "refresh-marker"
SIGNATURE = "signature-marker"

_SMALL = 1000
_TOO_LARGE_TO_READ = 256 << 20
_FILE = re.compile(r"/(api/resolve-cache/)?((?:datasets/)?[^/]+/[^/]+)/resolve/([^/]+)/(.*)")
_CALL = re.compile(r"/api/(?:models/|(datasets/))([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/([^/]*))?)?")


def _refusal(status, code):
    return Reply(status, {"X-Error-Code": code, "X-Error-Message": f"{code}, says the hub."}, b"{}")


def _json(document, headers=None):
    return Reply(200, {"Content-Type": "application/json"} | (headers or {}), json.dumps(document).encode())


@cache
def oid(content):
    if len(content) > _TOO_LARGE_TO_READ:
        return hashlib.sha256(content.tag.encode()).hexdigest()
    content = content[:]
    return (
        hashlib.sha256(content) if len(content) >= _SMALL else hashlib.sha1(b"blob %d\0%b" % (len(content), content))
    ).hexdigest()


class Hub(ExitStack):
    def __init__(self):
        super().__init__()
        self.token = TOKEN
        self.generation = 0
        """Raising it expires every signed URL."""
        self.page_size = 1000
        self.commit_hash = "sha1"
        self.heads, self._commits = {}, {}
        self.site, self.cdn = self.enter_context(Origin()), self.enter_context(Origin())
        self.site.reply, self._stored = self._reply, self.cdn.reply
        self.cdn.reply = self._check_signature

    @property
    def environment(self):
        return {"HF_ENDPOINT": self.site.base}

    @property
    def resolves(self):
        return [
            request for request in self.site.unhedged if "/resolve/" in request.target and "/api/" not in request.target
        ]

    def commit(self, repository, files):
        """Add or replace files on the main branch of `[datasets/]ORG/NAME`, and return the commit."""
        commit = hashlib.new(self.commit_hash, b"%d" % len(self._commits)).hexdigest()
        self._commits[repository, commit] = self._commits.get((repository, self.heads.get(repository)), {}) | files
        self.heads[repository] = commit
        self.cdn.objects |= {oid(content): content for content in files.values()}
        return commit

    def _reply(self, request):
        if request.raw_path == "/oauth/token":
            is_known = parse_qs(request.body.decode()).get("refresh_token") == [REFRESH_TOKEN]
            return _json({"access_token": self.token, "expires_in": 10**7}) if is_known else Reply(400)
        if file := _FILE.fullmatch(request.raw_path):
            cached, repository, revision, path = file.groups()
        elif call := _CALL.fullmatch(request.raw_path):
            kind, name, verb, revision, path = call.groups("")
            repository = kind + name
        else:
            return Reply(404)
        trusted, path = request.headers.get("authorization") == f"Bearer {self.token}", unquote(path)
        if repository not in self.heads or ("/private" in repository and not trusted):
            return _refusal(404 if trusted else 401, "RepoNotFound")
        if file and "/gated" in repository and path != "README.md" and not trusted:
            return _refusal(401, "GatedRepo")
        commit = self.heads[repository] if revision in ("", "main") else revision
        if (files := self._commits.get((repository, commit))) is None:
            return _refusal(404, "RevisionNotFound")
        if file:
            reply = self._file(request, repository, commit, path, files.get(path), cached)
            reply.headers["X-Repo-Commit"] = commit
            return reply
        if verb == "tree":
            reply = self._tree(request, files, path and f"{path}/")
            if "/gated" in repository and not trusted:
                reply.body = re.sub(rb'"[0-9a-f]{64}"', b'"%b"' % (b"*" * 64), reply.body)
            return reply
        if verb == "paths-info":
            wanted = parse_qs(request.body.decode())["paths"]
            return _json([entry for entry in _entries(files) if entry["path"] in wanted])
        return _json({"id": name, "sha": commit, "siblings": [{"rfilename": path} for path in files]})

    def _file(self, request, repository, commit, path, content, cached):
        if content is None:
            return _refusal(404, "EntryNotFound")
        if cached:
            reply = self._stored(request, oid(content))
            reply.headers["ETag"] = f'"{oid(content)}"'
            return reply
        linked = {"X-Linked-ETag": f'"{oid(content)}"'}
        if len(content) < _SMALL:
            return Reply(307, linked | {"Location": f"/api/resolve-cache/{repository}/resolve/{commit}/{quote(path)}"})
        signed = {"Signature": SIGNATURE, "Expires": self.generation, "Range": request.headers.get("range", "")}
        linked |= {"X-Linked-Size": len(content), "X-Xet-Hash": "0" * 64}
        return Reply(302, linked | {"Location": f"{self.cdn.url(oid(content))}?{urlencode(signed)}"})

    def _tree(self, request, files, folder):
        deep, start = request.query.get("recursive", "").lower() == "true", int(request.query.get("cursor", 0))
        below = [entry for entry in _entries(files) if entry["path"].startswith(folder)]
        if not below:
            return _refusal(404, "EntryNotFound")
        below = [entry for entry in below if deep or "/" not in entry["path"][len(folder) :]]
        following = (
            f"{self.site.base}{request.raw_path}?{urlencode(request.query | {'cursor': start + self.page_size})}"
        )
        more = start + self.page_size < len(below)
        return _json(below[start : start + self.page_size], {"Link": f'<{following}>; rel="next"' if more else None})

    def _check_signature(self, request):
        if "authorization" in request.headers:
            return Reply(400, body=b"Only one auth mechanism allowed")
        if request.query.get("Expires") != str(self.generation):
            return Reply(403, body=b"Request has expired")
        if request.query["Range"] not in ("", request.headers.get("range")):
            return Reply(403, body=b"invalid range")
        return self._stored(request)


def _entries(files):
    """Folders come first, as on the hub."""
    folders = {path[:at] for path in files for at, char in enumerate(path) if char == "/"}
    entries = [{"type": "directory", "path": path, "oid": "0" * 40, "size": 0} for path in sorted(folders)]
    for path, content in sorted(files.items()):
        entry = {"type": "file", "path": path, "size": len(content), "oid": oid(content)}
        large = {
            "oid": "1" * 40,
            "xetHash": "0" * 64,
            "lfs": {"oid": entry["oid"], "size": len(content), "pointerSize": 134},
        }
        entries.append(entry | large if len(content) >= _SMALL else entry)
    return entries
