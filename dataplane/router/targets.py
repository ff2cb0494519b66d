"""Which sandbox a request is for, from its host, its headers or its path. No I/O."""

import functools
import re
from collections.abc import Mapping
from typing import NamedTuple

from api import Key
from api.selectors import is_namespace_name, is_object_name
from dataplane import ports
from dataplane.proxy.connections import parse_address
from dataplane.proxy.http import bad_request
from dataplane.router.settings import Settings

_PORT = re.compile(r"[0-9]{1,5}")


class Target(NamedTuple):
    """The sandbox, port and path that a request names."""

    key: Key
    port: int
    path: str
    """With the query, exactly as the sandbox will get it."""
    uid: str = ""
    """If given, no other Sandbox of that name will do."""
    mount: str = ""
    """What was cut from the front of the path, when that named the sandbox."""
    by_host: bool = False

    @property
    def is_in_address(self) -> bool:
        """Whether a browser can be made to ask for it."""
        return self.by_host or bool(self.mount)


def target_of(headers: Mapping[str, str], path: str, settings: Settings) -> Target:
    """`headers` must be readable by lower-case names."""
    if not path.startswith("/"):
        raise bad_request("The request's target must be a path.")
    # First, so that no page can name another sandbox from its own origin.
    if named := port_and_id_in(headers.get("host", ""), settings.host_routing_domain):
        own_name, _, namespace = named[1].rpartition("--")
        return Target(_key(own_name, namespace), named[0], path, by_host=True)
    name, prefix = headers.get("x-sandbox-id"), settings.path_routing_prefix
    if not name and prefix and path.startswith(f"{prefix}/"):
        return _from_path(path, prefix)
    if not name:
        raise bad_request("X-Sandbox-ID header is required.")
    key = _key(name, headers.get("x-sandbox-namespace") or "default")
    port = parse_port(headers.get("x-sandbox-port") or str(ports.SANDBOXD_HTTP))
    # Clients cache this address, and it may be another tenant's by now. It is only checked.
    address = headers.get("x-sandbox-pod-ip")
    if address and not _could_be_a_pods(address, settings.allow_loopback_pod_ip):
        raise bad_request("Invalid target IP address.")
    return Target(key, port, path, headers.get("x-sandbox-uid", ""))


def port_and_id_in(host: str, domain: str) -> tuple[int, str] | None:
    """For a host PORT-ID.DOMAIN."""
    label, _, rest = host.lower().partition(":")[0].rstrip(".").partition(".")
    port, dash, name = label.partition("-")
    if not (domain and dash and port.isdecimal() and rest == domain.partition(":")[0]):
        return None
    return parse_port(port), name


def _from_path(path: str, prefix: str) -> Target:
    if not (parts := re.match(r"/([^/?]+)/([^/?]+)/([^/?]+)", path[len(prefix) :])):
        raise bad_request(f"The path must start with {prefix}/NAMESPACE/NAME/PORT.")
    mount = prefix + parts[0]
    rest = path[len(mount) :]
    rest = rest if rest.startswith("/") else f"/{rest}"
    return Target(_key(parts[2], parts[1]), parse_port(parts[3]), rest, mount=mount)


def _key(name: str, namespace: str) -> Key:
    if not is_object_name(name):
        raise bad_request("Invalid sandbox ID format.")
    if not is_namespace_name(namespace):
        raise bad_request("Invalid namespace format.")
    return Key(namespace, name)


def parse_port(text: str) -> int:
    if not (_PORT.fullmatch(text) and 0 < int(text) < 65536):
        raise bad_request("Invalid port format.")
    return int(text)


@functools.lru_cache(maxsize=1024)
def _could_be_a_pods(text: str, allow_loopback: bool) -> bool:
    try:
        address = parse_address(text)
    except ValueError:
        return False
    if address.is_link_local or address.is_multicast or address.is_unspecified:
        return False
    return allow_loopback or not address.is_loopback
