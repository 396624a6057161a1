"""The paths of the Hugging Face hub. Each is percent-encoded, and has no slash at its start. No I/O."""

import re
from typing import NamedTuple
from urllib.parse import quote

from rangefetch import urls
from rangefetch.errors import Invalid

_KINDS = "datasets|spaces|kernels|buckets"
_NAME = r"[^/?]+(?:/[^/?]+)?"  # The oldest repositories have no owner in their names.
_SPELLING = re.compile(
    rf"((?:(?:{_KINDS})/)?[^/@]+/[^/@]+)(?:@(refs/(?:convert|pr)/[^/]+|[^/]+))?(?:/(.*))?", re.DOTALL
)
_BUCKET_FILE = re.compile(r"(buckets/[^/?]+/[^/?]+)/resolve/()([^?]*)(?:\?.*)?")
_FILE = re.compile(rf"(?!api/)((?:(?:{_KINDS})/)?{_NAME}?)/resolve/([^/?]+)/([^?]*)(?:\?.*)?")
_CALL = re.compile(
    rf"api/(models|{_KINDS})/({_NAME})(?:/(revision|tree|treesize|paths-info|refs|commits|auth-check)(?:/[^?]*)?)?(?:\?.*)?"
)
_COMMIT = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")


class File(NamedTuple):
    repository: str
    """With its kind, unless it is a model."""
    revision: str
    """Empty in a bucket."""
    path: str

    @property
    def api(self) -> str:
        """Where the calls about its repository begin."""
        return f"api/{'' if re.match(f'(?:{_KINDS})/', self.repository) else 'models/'}{self.repository}"

    def on_main(self) -> "File":
        return self._replace(revision="" if self.repository.startswith("buckets/") else "main")

    def __str__(self) -> str:
        return f"{self.repository}/resolve/{self.revision and self.revision + '/'}{self.path}"


def resolve_path(url: str) -> str:
    """The path that an hf:// URL stands for."""
    if url == "hf://":
        return ""
    match = _SPELLING.fullmatch(url.removeprefix("hf://").removeprefix("models/"))
    if match is None:
        raise Invalid(f"'{urls.redact(url)}' is not of the form hf://[datasets/]ORG/REPO[@REVISION]/PATH")
    repository, revision, path = match.groups("")
    revision = "" if repository.startswith("buckets/") else quote(revision or "main", safe="%")
    return str(File(quote(repository), revision, quote(path)))


def file_of(path: str) -> File | None:
    match = _BUCKET_FILE.fullmatch(path) or _FILE.fullmatch(path)
    return File(*match.groups()) if match else None


def called_repository(path: str, method: str = "GET") -> str | None:
    """The repository, if this is a call that only reads about one."""
    if (match := _CALL.fullmatch(path)) is None or urls.climbs(path.partition("?")[0]):
        return None
    if method not in ("GET", "HEAD") and (method, match[3]) != ("POST", "paths-info"):
        return None
    return match[2] if match[1] == "models" else f"{match[1]}/{match[2]}"


def repository_of(path: str) -> str:
    return file.repository if (file := file_of(path)) else called_repository(path) or ""


def is_commit(revision: str) -> bool:
    return _COMMIT.fullmatch(revision) is not None
