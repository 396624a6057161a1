"""The variables that `rangefetch run` gives its command."""

from collections.abc import Collection, Mapping
from pathlib import Path
from urllib.parse import urlsplit

from rangefetch.errors import Invalid
from rangefetch.protocol import routes

# Opt-in, because each one steers every library in the process, and the daemon takes no writes.
REDIRECTS = {
    "s3": {"AWS_ENDPOINT_URL_S3": "{url}/s3", "S3_ENDPOINT_URL": "{url}/s3"},
    "levanter": {"AWS_ENDPOINT_URL": "{url}/s3"},
    "gs": {"STORAGE_EMULATOR_HOST": "{url}" + routes.GCS},
    "r2": {"R2_ENDPOINT_URL": "{url}/r2"},
    "weka": {"WEKA_ENDPOINT_URL": "{url}/weka"},
    # Xet downloads would bypass the endpoint. The client's own timeouts are shorter than an outage.
    "hf": {
        "HF_ENDPOINT": "{url}" + routes.HUB,
        "HF_HUB_DISABLE_XET": "1",
        "HF_HUB_ETAG_TIMEOUT": "86400",
        "HF_HUB_DOWNLOAD_TIMEOUT": "86400",
    },
    "http": {"http_proxy": "{proxy}"},
    "webdataset": {"GOPEN_REWRITE": "s3://={url}/s3/;https://={url}/https/;http://(?!{address}/)={url}/http/"},
    "wids": {"CURL_HOME": "{folder}"},
}

# Where clouds give out a machine's credentials, by plain http. The daemon never contacts them.
_METADATA_HOSTS = (
    "169.254.169.254,169.254.170.2,169.254.170.23,100.100.100.200,metadata.google.internal,fd00:ec2::254,fd00:ec2::23,"
    "[fd00:ec2::254],[fd00:ec2::23]"
)
_CREDENTIAL_URLS = ("AWS_EC2_METADATA_SERVICE_ENDPOINT", "AWS_CONTAINER_CREDENTIALS_FULL_URI", "IDENTITY_ENDPOINT")


def reachable(url: str) -> str:
    """Where a process on this host reaches a listener, which may be bound to every address."""
    return url.replace("//0.0.0.0:", "//127.0.0.1:").replace("//[::]:", "//[::1]:")


def variables(
    socket: str, url: str | None, redirects: Collection[str], environ: Mapping[str, str], folder: Path
) -> dict[str, str]:
    """`folder` is for files that must last as long as the command."""
    values = {"RANGEFETCH_SOCKET": socket}
    if url is None:
        if redirects:
            raise Invalid("--redirect needs the daemon's TCP listener, and this daemon has none")
        return values
    values["RANGEFETCH_URL"] = url
    address, _, secret = url.removeprefix("http://").partition("/~")
    proxy = f"http://x:{secret}@{address}" if secret else url
    for name in redirects:
        for variable, form in REDIRECTS[name].items():
            values[variable] = form.format(url=url, address=address, proxy=proxy, folder=folder)
    if "http" in redirects:
        direct = [_METADATA_HOSTS, *(urlsplit(environ[name]).netloc for name in _CREDENTIAL_URLS if environ.get(name))]
    elif any(name.lower() in ("http_proxy", "all_proxy") for name in environ):
        direct = [address.rpartition(":")[0].strip("[]")]  # A site's proxy cannot reach this host's loopback.
    else:
        direct = []
    if direct and (exempt := (environ.get("no_proxy") or environ.get("NO_PROXY") or "").strip()) != "*":
        values["no_proxy"] = values["NO_PROXY"] = ",".join(filter(None, (exempt, *direct)))
    if "wids" in redirects:
        _write_curlrc(folder, environ)
    return values


def _write_curlrc(folder: Path, environ: Mapping[str, str]) -> None:
    """The user's own curl settings, and two that keep an error page or a cut body from being saved."""
    try:
        own = Path(environ.get("CURL_HOME") or environ.get("HOME") or "/", ".curlrc").read_bytes()
    except OSError:
        own = b""
    (folder / ".curlrc").write_bytes(own + b"\nfail\nremove-on-error\n")
