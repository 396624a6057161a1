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
    anonymous: bool = False
    """Whether a read can do without the daemon's identity. If not, TCP serves it only where the settings list it."""


SCHEMES = {
    scheme.name: scheme
    for scheme in (
        Scheme("http", "http.backend:HttpBackend", port=80, anonymous=True),
        Scheme("https", "http.backend:HttpBackend", port=443, anonymous=True),
        Scheme("s3", "stores.s3:S3Backend", literal=True, listable=True),
        Scheme("hf", "stores.hub:HubBackend", literal=True, anonymous=True),
    )
}

_SOURCE = Scheme("")


def of(url: str) -> Scheme:
    """The row for a URL or a scheme's name, in any letter case. Anything else, such as a source, gets the defaults."""
    return SCHEMES.get(url.partition("://")[0].lower(), _SOURCE)


def in_words() -> str:
    *others, last = SCHEMES
    return f"{', '.join(others)} or {last}"
