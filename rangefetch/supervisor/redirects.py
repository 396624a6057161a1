"""The variables that `rangefetch run` gives its command."""

from collections.abc import Collection, Mapping
from pathlib import Path

from rangefetch.errors import Invalid

# Opt-in, because each one steers every library in the process, and the daemon takes no writes.
REDIRECTS = {
    "s3": {"AWS_ENDPOINT_URL_S3": "{url}/s3", "S3_ENDPOINT_URL": "{url}/s3"},
    "levanter": {"AWS_ENDPOINT_URL": "{url}/s3"},
    "http": {"http_proxy": "{url}"},
    "webdataset": {"GOPEN_REWRITE": "s3://={url}/s3/;https://={url}/https/;http://(?!{address}/)={url}/http/"},
    "wids": {"CURL_HOME": "{folder}"},
}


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
    address = url.removeprefix("http://")
    for name in redirects:
        for variable, form in REDIRECTS[name].items():
            values[variable] = form.format(url=url, address=address, folder=folder)
    if "http" not in redirects and any(name.lower() in ("http_proxy", "all_proxy") for name in environ):
        # A site's proxy cannot reach this host's loopback.
        exempt = (environ.get("no_proxy") or environ.get("NO_PROXY") or "").strip()
        if exempt != "*":
            host = address.rpartition(":")[0].strip("[]")
            values["no_proxy"] = values["NO_PROXY"] = f"{exempt},{host}".lstrip(",")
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
