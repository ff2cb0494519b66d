"""Which headers cross the router. No I/O."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from dataplane.router.refusal import REASON_HEADER

Headers: TypeAlias = list[tuple[str, str]]

_ONE_HOP = frozenset(
    [
        *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization"),
        *("proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "http2-settings"),
    ]
)
_NOT_FOR_SANDBOXES = _ONE_HOP | {
    *("authorization", "host", "expect", "forwarded", "x-real-ip"),
    *(f"x-forwarded-{part}" for part in ("for", "host", "port", "prefix", "proto")),
}
_NOT_FOR_CLIENTS = _ONE_HOP | {REASON_HEADER.lower()}


class Origin(NamedTuple):
    """Where a request came from, as the router itself saw it."""

    peer: str
    host: str
    scheme: str


def for_sandbox(headers: Iterable[tuple[str, str]], origin: Origin, mount: str) -> Headers:
    forwarded = {
        "X-Forwarded-For": origin.peer,
        "X-Forwarded-Host": origin.host,
        "X-Forwarded-Proto": origin.scheme,
        "X-Forwarded-Prefix": mount,
    }
    told = [(name, value) for name, value in forwarded.items() if value]
    return _without(list(headers), _NOT_FOR_SANDBOXES) + told


def for_client(headers: Iterable[tuple[str, str]]) -> Headers:
    return _without(list(headers), _NOT_FOR_CLIENTS)


def _without(headers: Headers, unwanted: frozenset[str]) -> Headers:
    listed = ",".join(value for name, value in headers if name.lower() == "connection")
    if listed not in ("", "keep-alive"):
        unwanted |= {name.strip() for name in listed.lower().split(",")}
    return [header for header in headers if header[0].lower() not in unwanted]
