"""Which proxy a request goes through: the one that `urllib.request` finds, unless no_proxy has a CIDR block for it."""

import contextlib
import ipaddress
import urllib.request

DEFAULT_PORTS = {"http": 80, "https": 443, "socks4": 1080, "socks4a": 1080, "socks5": 1080, "socks5h": 1080}


def proxy_for(scheme: str, host: str, port: int) -> str | None:
    """The proxy's URL, with a scheme."""
    proxies = urllib.request.getproxies()
    proxy = proxies.get(scheme) or proxies.get("all")
    if not proxy or urllib.request.proxy_bypass(f"[{host}]:{port}" if ":" in host else f"{host}:{port}"):
        return None
    if any(_in_block(host, entry.strip()) for entry in proxies.get("no", "").split(",")):
        return None
    kind, separator, rest = proxy.partition("://")
    return f"{'socks4' if kind == 'socks' else kind}://{rest}" if separator else f"http://{proxy}"


def _in_block(host: str, block: str) -> bool:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(host) in ipaddress.ip_network(block, strict=False)
    return False
