"""Which proxy a request goes through. The variables mean what they mean to curl. No I/O."""

import contextlib
import ipaddress
from collections.abc import Mapping

DEFAULT_PORTS = {"http": 1080, "https": 443, "socks4": 1080, "socks4a": 1080, "socks5": 1080, "socks5h": 1080}

_VARIABLES = {
    "http": ("http_proxy", "all_proxy", "ALL_PROXY"),  # Under CGI, a request's header could set HTTP_PROXY.
    "https": ("https_proxy", "HTTPS_PROXY", "all_proxy", "ALL_PROXY"),
}


def proxy_for(scheme: str, host: str, environ: Mapping[str, str]) -> str | None:
    """The proxy's URL, with a scheme."""
    proxy = next(filter(None, map(environ.get, _VARIABLES[scheme])), None)
    exempt = environ.get("no_proxy") or environ.get("NO_PROXY") or ""
    if proxy is None or exempt == "*" or any(_covers(entry, host) for entry in exempt.replace(",", " ").split()):
        return None
    kind, separator, rest = proxy.partition("://")
    return f"{'socks4' if kind == 'socks' else kind}://{rest}" if separator else f"http://{proxy}"


def _covers(entry: str, host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        domain = entry.lower().removeprefix(".").removesuffix(".")
        return f".{host.lower().removesuffix('.')}".endswith(f".{domain}")
    with contextlib.suppress(ValueError):
        return address in ipaddress.ip_network(entry, strict=False)
    return False
