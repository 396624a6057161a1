"""The headers in which servers give a digest of a whole object. No I/O."""

import base64
import contextlib
import re
from collections.abc import Mapping

S3_MODE = "x-amz-checksum-mode"
S3_PREFIX = "x-amz-checksum-"
S3_ALGORITHMS = ("crc64nvme", "crc32c", "crc32", "sha256", "sha1", "sha512", "md5")

_LENGTHS = {"crc32": 4, "crc32c": 4, "crc64nvme": 8, "md5": 16, "sha1": 20, "sha256": 32, "sha512": 64}
_LISTED = re.compile(r"([\w-]+)=:?([A-Za-z0-9+/]+=*)")
_SPELLINGS = {"sha-256": "sha256", "sha-512": "sha512", "sha": "sha1"}
_OF_PARTS = re.compile(r"([^-]+)-([0-9]{1,5})")


def of_object(headers: Mapping[str, str], whole: bool) -> dict[str, str]:
    """By algorithm, in hexadecimal. Some headers describe the object only in a reply that is of the `whole` of it."""
    found: list[tuple[str, str]] = []
    composite = headers.get("x-amz-checksum-type", "").upper() == "COMPOSITE"
    for name, value in ((name.lower(), value.strip()) for name, value in headers.items()):
        if name in ("x-goog-hash", "repr-digest"):
            found += ((_SPELLINGS.get(kind.lower(), kind.lower()), text) for kind, text in _LISTED.findall(value))
        elif name == "x-ms-blob-content-md5" or (whole and name == "content-md5"):
            found.append(("md5", value))
        elif whole and name.startswith(S3_PREFIX) and not composite:
            found.append((name.removeprefix(S3_PREFIX), value))
    sent_as = headers.get("Content-Encoding") or "identity"
    if headers.get("x-goog-stored-content-encoding", sent_as) != sent_as:  # Google unpacked it, but hashed the gzip.
        return {}
    return {algorithm: value for algorithm, text in found if (value := _as_hex(algorithm, text))}


def composite(headers: Mapping[str, str]) -> tuple[str, str, int] | None:
    """The algorithm, the value and the number of parts of an S3 object's checksum of its parts' checksums."""
    for algorithm in S3_ALGORITHMS:
        match = _OF_PARTS.fullmatch(headers.get(S3_PREFIX + algorithm, "").strip())
        if match and int(match[2]) and (value := _as_hex(algorithm, match[1])):
            return algorithm, value, int(match[2])
    return None


def as_base64(value: str) -> str:
    return base64.b64encode(bytes.fromhex(value)).decode()


def _as_hex(algorithm: str, text: str) -> str:
    with contextlib.suppress(ValueError):
        if len(raw := base64.b64decode(text, validate=True)) == _LENGTHS.get(algorithm):
            return raw.hex()
    return ""
