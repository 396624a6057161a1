"""The variables that `rangefetch run` gives its command."""

import os
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import urlsplit

from rangefetch import urls
from rangefetch.config import Settings
from rangefetch.protocol import routes
from rangefetch.supervisor.data import Data

# `store` is the run's address with its secret, without which the daemon passes no request on.
REDIRECTS = {
    "s3": {
        "AWS_ENDPOINT_URL_S3": "{store}/s3",  # AWS_ENDPOINT_URL would redirect every AWS service.
        "S3_ENDPOINT_URL": "{store}/s3",  # For s5cmd and MosaicML streaming.
        "AWS_ALLOW_HTTP": "true",  # For clients that are built on Rust's object_store.
        # Without TLS, rclone cannot upload as it does to AWS. It still sends each body's MD5.
        "RCLONE_S3_USE_UNSIGNED_PAYLOAD": "true",
        "RCLONE_S3_USE_DATA_INTEGRITY_PROTECTIONS": "false",
    },
    "levanter": {"AWS_ENDPOINT_URL": "{store}/s3"},
    "gs": {"STORAGE_EMULATOR_HOST": "{store}" + routes.GCS},
    "r2": {"R2_ENDPOINT_URL": "{store}/r2"},
    "weka": {"WEKA_ENDPOINT_URL": "{store}/weka"},
    # Xet downloads would bypass the endpoint. The client's own timeouts are shorter than an outage.
    "hf": {
        "HF_ENDPOINT": "{store}" + routes.HUB,
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_ETAG_TIMEOUT": "86400",
        "HF_HUB_DOWNLOAD_TIMEOUT": "86400",
    },
    "http": {"http_proxy": "{proxy}"},
    "webdataset": {"GOPEN_REWRITE": "s3://={url}/s3/;https://={url}/https/;http://(?!{address}/)={url}/http/"},
    "wids": {"CURL_HOME": "{folder}"},
}
_OF_STORES = {"s3", "gs", "hf", "http", "r2", "weka"}
"""The redirects that `--data` makes for the URLs that begin with their names."""
_OUTRANKED = {"S3_ENDPOINT_URL": "S3_ENDPOINT_URL", "AWS_ENDPOINT_URL_S3": "AWS_ENDPOINT"}
"""Each of these would take a client away from the store in a variable that the daemon does not read."""

# Where clouds give out a machine's credentials, by plain http. The daemon never contacts them.
_METADATA_HOSTS = (
    "169.254.169.254,169.254.170.2,169.254.170.23,100.100.100.200,metadata.google.internal,fd00:ec2::254,fd00:ec2::23"
)
_CREDENTIAL_URLS = ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_CONTAINER_CREDENTIALS_FULL_URI", "IDENTITY_ENDPOINT")


@dataclass(frozen=True)
class Steering:
    redirects: Collection[str] = ()
    web_data: Collection[str] = ()
    """The prefixes that fsspec and webdataset read through the daemon."""
    implied: Collection[str] = ()
    """The redirects that only `--data` has asked for."""

    @classmethod
    def of(cls, redirects: Collection[str], data: Data | None, settings: Settings) -> "Steering":
        """`data` is None without `--data`."""
        prefixes = [*(data.prefixes if data else ()), *(settings.allow if "http" in redirects else ())]
        web = [prefix for prefix in prefixes if urls.split(prefix)[0] in urls.WEB]
        everything = ["http://"] if "http" in redirects and not (data or settings.allow) else []
        implied = (data.kinds & _OF_STORES if data else set()) - set(redirects)
        return cls({*redirects, *implied}, web + everything, implied)

    def variables(
        self, socket: str, url: str | None, secret: str, environ: Mapping[str, str], folder: Path
    ) -> dict[str, str]:
        """`folder` is for files that must last as long as the command."""
        values = {"RANGEFETCH_SOCKET": socket}
        if url is None:
            return values
        values["RANGEFETCH_URL"] = url
        address, _, needed = url.removeprefix("http://").partition("/~")
        proxy, store = f"http://x:{needed}@{address}" if needed else url, f"http://{address}/~{secret}"
        if self.web_data:
            values |= _steer_web_clients(self.web_data, url, environ, folder)
        for name in self.redirects:
            for variable, form in REDIRECTS[name].items():
                values[variable] = form.format(url=url, store=store, address=address, proxy=proxy, folder=folder)
        for variable in _would_change_the_store(environ) if "s3" in self.implied else ():
            del values[variable]
        if "AWS_ENDPOINT_URL_S3" in values:
            values |= _add_module("site_hook.py", "sitecustomize.py", environ, folder)
            if "s3" in self.implied and "AWS_ENDPOINT_URL_S3" not in environ:
                values["RANGEFETCH_STANDS_FOR"] = environ.get("AWS_ENDPOINT_URL", "")
            if "AWS_VIRTUAL_HOSTED_STYLE_REQUEST" in environ:  # object_store would leave the bucket out.
                values["AWS_VIRTUAL_HOSTED_STYLE_REQUEST"] = "false"
        if "http" in self.redirects:
            # gRPC would ask http_proxy for a tunnel. To it, an empty variable means no proxy.
            values["grpc_proxy"] = next(filter(None, map(environ.get, ("grpc_proxy", "https_proxy", "http_proxy"))), "")
            direct = [_METADATA_HOSTS, *(urlsplit(environ[one]).netloc for one in _CREDENTIAL_URLS if environ.get(one))]
            # botocore needs these brackets, but httpx cannot start with them.
            if environ.get("AWS_EC2_METADATA_SERVICE_ENDPOINT_MODE", "").lower() == "ipv6":
                direct.append("[fd00:ec2::254]")
        elif any(name.lower() in ("http_proxy", "all_proxy") for name in environ):
            direct = [address.rpartition(":")[0]]  # A site's proxy cannot reach this host's loopback.
        else:
            direct = []
        if direct and (exempt := (environ.get("no_proxy") or environ.get("NO_PROXY") or "").strip()) != "*":
            values["no_proxy"] = values["NO_PROXY"] = ",".join(filter(None, (exempt, *direct)))
        if "wids" in self.redirects:
            _write_curlrc(folder, environ)
        return values


def endpoints_among(variables: Collection[str]) -> list[str]:
    """The main variable of each redirect that is in force."""
    return [name for name in (next(iter(one)) for one in REDIRECTS.values()) if name in variables]


def _would_change_the_store(environ: Mapping[str, str]) -> list[str]:
    store = (environ.get("AWS_ENDPOINT_URL_S3") or environ.get("AWS_ENDPOINT_URL") or "").rstrip("/")
    return [ours for ours, theirs in _OUTRANKED.items() if environ.get(theirs, "").rstrip("/") not in ("", store)]


def _add_module(source: str, name: str, environ: Mapping[str, str], folder: Path) -> dict[str, str]:
    """Copies a file of this package to where the command's Python finds it first."""
    (modules := folder / "python").mkdir(exist_ok=True)
    shutil.copy(Path(__file__).with_name(source), modules / name)
    return {"PYTHONPATH": os.pathsep.join(filter(None, (str(modules), environ.get("PYTHONPATH"))))}


def _steer_web_clients(prefixes: Collection[str], url: str, environ: Mapping[str, str], folder: Path) -> dict[str, str]:
    """`fsspec_http.py` explains fsspec's part. webdataset refuses its variable under WDS_SECURE."""
    values = _add_module("fsspec_http.py", "rangefetch_run.py", environ, folder)
    (package := folder / "python/rangefetch_run-0.dist-info").mkdir()
    entries = "".join(f"{scheme} = rangefetch_run:HTTPFileSystem\n" for scheme in urls.WEB)
    (package / "entry_points.txt").write_text(f"[fsspec.specs]\n{entries}")
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: rangefetch-run\nVersion: 0\n")
    values["RANGEFETCH_WEB_DATA"] = " ".join(prefixes)
    secure = [prefix.removeprefix("https://") for prefix in prefixes if prefix.startswith("https://")]
    if secure and environ.get("WDS_SECURE", "0") == "0":
        # Its rules are split at = and ;.
        pattern = "|".join(map(re.escape, secure)).replace("=", r"\x3d").replace(";", r"\x3b")
        rule = rf"https://({pattern})={url}/https/\1"
        values["GOPEN_REWRITE"] = ";".join(filter(None, (environ.get("GOPEN_REWRITE"), rule)))
    return values


def _write_curlrc(folder: Path, environ: Mapping[str, str]) -> None:
    """The user's own curl settings, and two that keep an error page or a cut body from being saved."""
    try:
        own = Path(environ.get("CURL_HOME") or environ.get("HOME") or "/", ".curlrc").read_bytes()
    except OSError:
        own = b""
    (folder / ".curlrc").write_bytes(own + b"\nfail\nremove-on-error\n")
