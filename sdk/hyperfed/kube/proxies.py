"""Picks the proxy for an API server, by the same rules as kubectl.

The rules of Python and aiohttp differ: they know no CIDR ranges, and don't exempt loopback.
"""

import ipaddress
from collections.abc import Mapping
from contextlib import suppress

from yarl import URL

_Address = ipaddress.IPv4Address | ipaddress.IPv6Address


def proxy_for(server: str, given: str | None, environment: Mapping[str, str]) -> URL | None:
    """Return the proxy, if any. `given` is the kubeconfig's `proxy-url`. Raises ValueError."""

    def variable(name: str) -> str:
        return (environment.get(name.upper()) or environment.get(name) or "").strip()

    if given:
        return _checked(given, "its proxy-url")
    url = URL(server)
    name, host = f"{url.scheme}_proxy", url.raw_host or ""
    address = _address(host)
    if not variable(name) or host == "localhost" or (address and address.is_loopback):
        return None
    entries = (entry.strip() for entry in variable("no_proxy").lower().split(","))
    if any(_covers(entry, host, url.port) for entry in entries if entry):
        return None
    return _checked(variable(name), name.upper())


def _checked(text: str, source: str) -> URL:
    """Parse a proxy's URL. It may hold a password, so no error quotes it."""
    with suppress(ValueError):
        url = URL(text if "://" in text else f"http://{text}")
        if url.scheme in ("http", "https") and url.host:
            return url
    raise ValueError(f"{source} is not the address of an http:// or https:// proxy")


def _address(host: str) -> _Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _covers(entry: str, host: str, port: int | None) -> bool:
    address = _address(host)
    with suppress(ValueError):
        network = ipaddress.ip_network(entry, strict=False)
        return address is not None and address in network
    name, colon, digits = entry.rpartition(":")
    if not colon:
        name = entry
    elif digits != str(port):
        return False
    if named := _address(name.strip("[]")):
        return named == address
    if name.startswith((".", "*.")):
        return host.endswith(name.removeprefix("*"))
    return entry == "*" or f".{host}".endswith(f".{name}")
