"""The table of URL schemes. Spelling, routes, access rules and the choice of a backend all read it."""

from typing import NamedTuple


class Scheme(NamedTuple):
    name: str
    """NAME://REST has the route /NAME/REST."""
    backend: str = ""
    """Its class in `rangefetch.origin`, as MODULE:CLASS."""
    port: int | None = None
    """The default port, if a host follows the scheme."""
    literal: bool = False
    """Whether a bucket and a plain key follow the scheme. Other URLs are percent-encoded, and may have a query."""
    listable: bool = False
    buckets: bool = False
    """Whether its first step is a bucket, so that S3 clients can take its route for an endpoint."""
    anonymous: bool = False
    """Whether a read can do without the daemon's identity. If not, TCP serves it only where the settings list it."""
    source_only: bool = False
    """Whether only a source leads to it. Its URLs are then the daemon's own: SCHEME://SOURCE/PATH."""
    route: str = ""
    """The scheme that it is another spelling of."""
    settings: tuple[str, ...] = ()
    """The keys of a source that apply to it."""


_OF_CLOUDS = ("headers", "endpoint", "anonymous")
_OF_AWS = (*_OF_CLOUDS, "profile", "region")  # A web source may have them too, for its mirrors on S3.
_CLOUD = Scheme("", literal=True, listable=True, buckets=True, settings=_OF_CLOUDS)
_AZURE = _CLOUD._replace(backend="stores.azure:AzureBackend")
_PRIVATE = Scheme("", literal=True, listable=True, source_only=True)
_WEB = Scheme("", "http.web:WebBackend", anonymous=True, settings=(*_OF_AWS, "ignore_query", "stored_bytes"))

SCHEMES = {
    scheme.name: scheme
    for scheme in (
        _WEB._replace(name="http", port=80),
        _WEB._replace(name="https", port=443),
        _CLOUD._replace(
            name="s3",
            backend="stores.s3:S3Backend",
            settings=(*_OF_AWS, "addressing_style", "requester_pays"),
        ),
        _CLOUD._replace(name="gs", backend="stores.gcs:GcsBackend", settings=(*_OF_CLOUDS, "requester_pays")),
        _AZURE._replace(name="az"),
        _AZURE._replace(name="abfs", route="az"),
        _AZURE._replace(name="abfss", route="az"),
        _WEB._replace(name="hf", backend="stores.hub:HubBackend", literal=True, listable=True, settings=_OF_AWS),
        _PRIVATE._replace(name="file", backend="stores.folder:FolderBackend"),
        _PRIVATE._replace(name="fsspec", backend="stores.fsspec:FsspecBackend", settings=("options",)),
    )
}

PUBLIC = tuple(name for name, scheme in SCHEMES.items() if not scheme.source_only)
"""Those that work without a source."""

_SOURCE = Scheme("")


def of(url: str) -> Scheme:
    """The row for a URL or a scheme's name, in any letter case. Anything else, such as a source, gets the defaults."""
    return SCHEMES.get(url.partition("://")[0].lower(), _SOURCE)


def in_words() -> str:
    *others, last = (name for name in PUBLIC if not SCHEMES[name].route)
    return f"{', '.join(others)} or {last}"
