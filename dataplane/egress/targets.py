"""Read where a request is going, and refuse what could be read in two ways. No I/O."""

import contextlib
import re
from typing import NamedTuple
from urllib.parse import unquote

from dataplane.egress.errors import ambiguous
from dataplane.proxy.connections import parse_address
from dataplane.proxy.http import bad_request

_AUTHORITY = re.compile(
    r"(?:\[(?P<six>[0-9a-f:.]+)\]|(?P<name>[-\w.]+?)\.?)(?::(?P<port>\d{1,5}))?", re.ASCII
)
_NAME = re.compile(r"([-\w]{1,63}\.)*[-\w]{1,63}", re.ASCII)
# Resolvers take 2130706433 and 0x7f.1 for addresses.
_NUMBER = re.compile(r"\d+|0x[0-9a-f]*")
_URL = re.compile(r"(?P<scheme>https?)://(?P<authority>[^/?]*)(?P<rest>.*)", re.IGNORECASE)
_NPM_SCOPE = re.compile(r"(/@[-\w.~]+)%2[fF]", re.ASCII)
_UNCLEAR = {
    r"%(?![0-9a-fA-F]{2})": "a broken % escape",
    r"%(5[cC]|25)": "an escaped \\ or %",
}
_UNCLEAR_DECODED = {
    r"//": "an empty part",
    r"[\x00-\x1f\x7f\\;?#\ufffd]": "a control character, bad UTF-8, or one of \\ ; ? #",
    r"[. ](/|$)": "a part that ends in a dot or a space",
}


class Target(NamedTuple):
    host: str
    port: int

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    @property
    def is_address(self) -> bool:
        return ":" in self.host or self.host.rpartition(".")[2].isdecimal()

    def is_called(self, server_name: str) -> bool:
        """In a TLS handshake, which names no server if it is for an address."""
        return (
            server_name.lower().removesuffix(".") == self.host if server_name else self.is_address
        )


def target_of(authority: str, default_port: int | None) -> Target:
    found = _AUTHORITY.fullmatch(authority.lower()) if len(authority) < 262 else None
    host = found and _canonical(found["six"] or found["name"])
    port = int(found["port"]) if found and found["port"] else default_port
    if not (host and port and port < 65536):
        raise bad_request(f"{authority[:80]!r} is not a host and a port")
    return Target(host, port)


def split_url(url: str) -> tuple[bool, Target, str]:
    """Whether it is https, where it leads, and its path with the query."""
    if (found := _URL.fullmatch(url)) is None:
        raise bad_request("this is a proxy: send CONNECT, or a whole http:// or https:// URL")
    secure, rest = found["scheme"].lower() == "https", found["rest"]
    target = target_of(found["authority"], 443 if secure else 80)
    return secure, target, rest if rest[:1] == "/" else f"/{rest}"


def readings_of(asked: str) -> list[str]:
    """The path, decoded and without the query, in each way that a server may read it.

    Some take %2F for a slash, and others for part of a name. Raises ProxyError if they may differ
    in any other way.
    """
    raw = asked.partition("?")[0]
    decoded = unquote(raw)
    for text, faults in ((raw, _UNCLEAR), (decoded, _UNCLEAR_DECODED)):
        for pattern, fault in faults.items():
            if re.search(pattern, text):
                raise ambiguous(f"the path has {fault}")
    # To a registry, npm's /@scope%2fname is /@scope/name.
    return [*dict.fromkeys([decoded, with_whole_names(_NPM_SCOPE.sub(r"\1/", raw))])]


def with_whole_names(asked: str) -> str:
    """The path, decoded but for each %2F, and without the query."""
    parts = asked.partition("?")[0].split("/")
    return "/".join(unquote(part).replace("/", "%2F") for part in parts)


def _canonical(host: str) -> str | None:
    with contextlib.suppress(ValueError):
        return str(parse_address(host))
    is_name = _NAME.fullmatch(host) and not _NUMBER.fullmatch(host.rpartition(".")[2])
    return host if is_name else None
