"""Which proxy leads to a host, by the rules of kubectl and other Go programs. No I/O."""

import contextlib
import ipaddress
import os
from typing import TypeAlias
from urllib.parse import urlsplit

_Address: TypeAlias = ipaddress.IPv4Address | ipaddress.IPv6Address

_DEFAULT_PORTS = {"http": 80, "https": 443, "socks5": 1080}


def proxy_variable(name: str) -> str:
    """Upper case wins, as in Go. Python's own libraries prefer lower case."""
    return os.environ.get(name.upper()) or os.environ.get(name.lower()) or ""


def proxy_to(url: str) -> str:
    """What the environment names for this URL, with a scheme. Empty for a direct connection."""
    parts = urlsplit(url)
    port = parts.port or _DEFAULT_PORTS[parts.scheme]
    if bypasses_proxy(parts.hostname or "", port, proxy_variable("no_proxy")):
        return ""
    return (named := proxy_variable(f"{parts.scheme}_proxy")) and _with_scheme(named)


def proxy_url(text: str, schemes: tuple[str, ...]) -> str:
    """With its scheme and port. The ValueError never quotes it, because it may hold a password."""
    with contextlib.suppress(ValueError):
        parts = urlsplit(_with_scheme(text))
        if parts.scheme in schemes and parts.hostname and parts.port != 0:
            port = "" if parts.port else f":{_DEFAULT_PORTS[parts.scheme]}"
            return f"{parts.scheme}://{parts.netloc}{port}"
    raise ValueError(f"the proxy must be HOST:PORT, or a URL of {' or '.join(schemes)}")


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def bypasses_proxy(host: str, port: int, no_proxy: str) -> bool:
    """`no_proxy` lists `*`, CIDRs, and addresses or domains with an optional port."""
    entries = filter(None, (entry.strip().lower() for entry in no_proxy.split(",")))
    return is_loopback(host) or any(_matches(entry, host.lower(), port) for entry in entries)


def _with_scheme(proxy: str) -> str:
    return proxy.replace("socks5h://", "socks5://") if "://" in proxy else f"http://{proxy}"


def _matches(entry: str, host: str, port: int) -> bool:
    address = _address(host)
    with contextlib.suppress(ValueError):
        network = ipaddress.ip_network(entry, strict=False)
        return address is not None and address in network
    name, colon, only_port = entry.rpartition(":")
    if colon and only_port != str(port):
        return False
    name = name.strip("[]") if colon else entry
    if entry == "*" or address:
        return entry == "*" or _address(name) == address
    below = name.removeprefix("*")  # with a dot first, it means only the names below it
    return host.endswith(below) if below.startswith(".") else f".{host}".endswith(f".{name}")


def _address(text: str) -> _Address | None:
    with contextlib.suppress(ValueError):
        return ipaddress.ip_address(text)
    return None
