"""Which headers cross the router. No I/O."""

from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

from dataplane.proxy.headers import hop_by_hop
from dataplane.router.errors import REASON_HEADER

Headers: TypeAlias = list[tuple[str, str]]

_NOT_FOR_SANDBOXES = frozenset(
    [
        *("authorization", "host", "expect", "forwarded", "x-real-ip"),
        *(f"x-forwarded-{part}" for part in ("for", "host", "port", "prefix", "proto")),
    ]
)
_NOT_FOR_CLIENTS = frozenset([REASON_HEADER.lower()])


class Forwarded(NamedTuple):
    """Where a request came from, as the router itself saw it."""

    peer: str
    host: str
    scheme: str


def for_sandbox(headers: Iterable[tuple[str, str]], source: Forwarded, mount: str) -> Headers:
    forwarded = {
        "X-Forwarded-For": source.peer,
        "X-Forwarded-Host": source.host,
        "X-Forwarded-Proto": source.scheme,
        "X-Forwarded-Prefix": mount,
    }
    told = [(name, value) for name, value in forwarded.items() if value]
    return _without(list(headers), _NOT_FOR_SANDBOXES) + told


def for_client(headers: Iterable[tuple[str, str]]) -> Headers:
    return _without(list(headers), _NOT_FOR_CLIENTS)


def _without(headers: Headers, unwanted: frozenset[str]) -> Headers:
    hop = hop_by_hop(",".join(value for name, value in headers if name.lower() == "connection"))
    return [h for h in headers if (name := h[0].lower()) not in hop and name not in unwanted]
