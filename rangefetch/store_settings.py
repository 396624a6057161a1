"""The settings that decide which stores a daemon reads, and as whom. A run compares its own with the daemon's."""

import contextlib
import hashlib
import os
import re
from collections.abc import Container, Mapping
from pathlib import Path

from rangefetch.config import Settings

Digests = dict[str, dict[str, str]]
"""For each store, and for the sources and the parent: a digest of each setting that has a value."""

ENDPOINTS = ("AWS_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3", "STORAGE_EMULATOR_HOST", "HF_ENDPOINT")
_VARIABLES = {
    "S3": re.compile(
        "AWS_(ENDPOINT_URL(_S3)?|IGNORE_CONFIGURED_ENDPOINT_URLS|(DEFAULT_)?PROFILE|ACCESS_KEY_ID|SECRET_ACCESS_KEY"
        "|(SESSION|SECURITY)_TOKEN|ROLE_ARN|CONTAINER_CREDENTIALS_.*|(CONFIG|SHARED_CREDENTIALS|WEB_IDENTITY_TOKEN)_FILE)"
    ),
    "GCS": re.compile("STORAGE_EMULATOR_HOST|GOOGLE_(APPLICATION_CREDENTIALS|CLOUD_UNIVERSE_DOMAIN)|CLOUDSDK_CONFIG"),
    "Azure": re.compile("AZURE_(STORAGE_.*|(TENANT|CLIENT)_.*|AUTHORITY_HOST|FEDERATED_TOKEN_FILE|CONFIG_DIR)"),
    "hub": re.compile("HF_(ENDPOINT|TOKEN|TOKEN_PATH)|HUGGING_FACE_HUB_TOKEN"),
    "web": re.compile("NETRC"),
}
_DEFAULT_FILES = (  # Two jobs of one user may have different home folders.
    ("S3", "AWS_SHARED_CREDENTIALS_FILE", "~/.aws/credentials"),
    ("S3", "AWS_CONFIG_FILE", "~/.aws/config"),
    ("GCS", "CLOUDSDK_CONFIG", "~/.config/gcloud"),
    ("Azure", "AZURE_CONFIG_DIR", "~/.azure"),
)
_PATHS = ("_FILE", "_PATH", "_DIR", "_CONFIG", "APPLICATION_CREDENTIALS", "NETRC")


def of_environment(environ: Mapping[str, str]) -> Digests:
    found: Digests = {store: {} for store in _VARIABLES}
    for name, value in environ.items():
        for store, pattern in _VARIABLES.items():
            if value and pattern.fullmatch(name):
                found[store][name] = _digest(_absolute(value) if name.endswith(_PATHS) else value)
    if os.path.exists(token := _absolute(f"{environ.get('HF_HOME') or '~/.cache/huggingface'}/token")):
        found["hub"]["the hub's token file"] = _digest(token)
    for store, variable, default in _DEFAULT_FILES:
        if not environ.get(variable) and os.path.exists(path := _absolute(default)):
            found[store][default] = _digest(path)
    with contextlib.suppress(OSError):
        config = Path(_absolute(environ.get("AWS_CONFIG_FILE") or "~/.aws/config"))
        if config.is_file() and (lines := re.findall(rb"(?m)^\s*endpoint_url\s*=\s*(\S+)", config.read_bytes())):
            found["S3"]["endpoint_url in the AWS config"] = _digest(lines)
    return found


def of_settings(settings: Settings) -> Digests:
    # A Site's repr leaves its secrets out.
    sources = {one.name: ([vars(site) for site in one.sites], one.immutable) for one in settings.sources}
    found = {f"source {name}": {f"the source '{name}'": _digest(value)} for name, value in sources.items()}
    return found | {"parent": {"--parent": _digest(settings.parent)} if settings.parent else {}}


def differences(asked: Digests, own: Digests, *, exactly: Container[str], ignored: Container[str]) -> list[str]:
    """The names of the settings that differ.

    A store for which nothing is asked counts only if `exactly` has its name, or "*".
    """
    found = []
    for store in asked.keys() | own.keys():
        wanted, had = asked.get(store, {}), own.get(store, {})
        if "*" in exactly or store in exactly or any(name not in ignored for name in wanted):
            found += [name for name in wanted | had if wanted.get(name) != had.get(name) and name not in ignored]
    return sorted(found)


def _absolute(path: str) -> str:
    return os.path.abspath(os.path.expanduser(path))


def _digest(value: object) -> str:
    return hashlib.sha256(ascii(value).encode()).hexdigest()
