"""The Hugging Face hub: `hf://` URLs, and the `resolve` URLs that they stand for."""

import contextlib
import re
from collections.abc import Mapping
from pathlib import Path
from urllib.parse import quote

from rangefetch import urls
from rangefetch.errors import Invalid
from rangefetch.origin.backend import Request
from rangefetch.origin.http.backend import BackendSetup, HttpBackend, Prepared
from rangefetch.sources import Site, web_base

_PATH = re.compile(r"((?:datasets/|spaces/)?[^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*))?")


class HubBackend(HttpBackend):
    expects_redirect = True
    denied_advice = ". A gated or private repository needs the daemon to have HF_TOKEN, and over TCP also --allow"

    def __init__(self, setup: BackendSetup) -> None:
        super().__init__(setup)
        self.web_prefix = web_base(setup.environ.get("HF_ENDPOINT") or "https://huggingface.co") + "/"
        self._environ = setup.environ
        self._token = _find_token(setup.environ)
        self.has_token = bool(self._token)

    def renew_credentials(self, site: Site) -> None:
        if token := _find_token(self._environ):
            self._token, self.has_token = token, True

    def expand(self, url: str) -> str:
        if not url.startswith("hf://"):
            return url
        if url == "hf://":
            return self.web_prefix
        match = _PATH.fullmatch(url.removeprefix("hf://").removeprefix("models/"))
        if match is None:
            raise Invalid(f"'{urls.redact(url)}' is not of the form hf://[datasets/]ORG/REPO[@REVISION]/PATH")
        repo, revision, path = match.groups()
        return f"{self.web_prefix}{quote(repo)}/resolve/{quote(revision or 'main', safe='%')}/{quote(path or '')}"

    async def prepare(self, request: Request, query: str) -> Prepared:
        url, headers, _ = prepared = await super().prepare(request, query)
        if self._token and request.state.privileged and "authorization" not in map(str.lower, headers):
            return Prepared(url, headers | {"Authorization": f"Bearer {self._token}"}, private=True)
        return prepared


def _find_token(environ: Mapping[str, str]) -> str:
    """The user's token, from where the hub's own tools keep it."""
    token = environ.get("HF_TOKEN") or environ.get("HUGGING_FACE_HUB_TOKEN") or ""
    if not token:
        home = environ.get("HF_HOME") or f"{environ.get('XDG_CACHE_HOME') or '~/.cache'}/huggingface"
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            token = Path(environ.get("HF_TOKEN_PATH") or f"{home}/token").expanduser().read_text("utf-8-sig")
    return token.strip()
