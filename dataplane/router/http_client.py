"""HTTP/1.1 connections to pods."""

import socket

import aiohttp
from aiohttp import hdrs
from aiohttp.abc import AbstractResolver, ResolveResult
from yarl import URL

from dataplane.aiohttp_patches import use_response_handler
from dataplane.router.backends import Backend
from dataplane.router.errors import NotDelivered
from dataplane.router.resolver import BackendResolver
from dataplane.router.responses import StrictResponseHandler
from dataplane.router.targets import Target
from dataplane.router.timeouts import DIAL_SECONDS, KEEPALIVE_SECONDS

BUFFER_BYTES = 128 * 1024
MAX_LINE_BYTES = 16 * 1024


class Interrupted(Exception):
    """The connection broke, and the request may have been delivered."""


class NotUpgraded(Exception):
    """The sandbox declined a WebSocket with this ordinary response."""

    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.response = response


def new_session(resolver: BackendResolver) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=_PodConnector(resolver),
        timeout=aiohttp.ClientTimeout(sock_connect=DIAL_SECONDS),
        middlewares=(_once_and_nowhere_else,),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=(hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.CONTENT_TYPE, hdrs.USER_AGENT),
        auto_decompress=False,
        read_bufsize=BUFFER_BYTES,
        max_line_size=MAX_LINE_BYTES,
        max_field_size=MAX_LINE_BYTES,
    )


def url_of(backend: Backend, target: Target) -> URL:
    """The host is the pod's UID, so that a kept connection is never another pod's.

    The query goes in as part of the path, where nothing normalises it.
    """
    host = f"{backend.pod_uid}.pod"
    return URL.build(scheme="http", host=host, port=target.port, path=target.path, encoded=True)


class _PodConnector(aiohttp.TCPConnector):
    def __init__(self, resolver: BackendResolver) -> None:
        super().__init__(
            limit=0,
            resolver=_PodResolver(resolver),
            use_dns_cache=False,
            keepalive_timeout=KEEPALIVE_SECONDS,
        )
        use_response_handler(self, StrictResponseHandler)


class _PodResolver(AbstractResolver):
    """aiohttp calls it for each new connection, so each one gets the live pod check."""

    def __init__(self, resolver: BackendResolver) -> None:
        self._resolver = resolver

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        address = await self._resolver.address_to_dial(host.removesuffix(".pod"))
        family = socket.AF_INET6 if ":" in address else socket.AF_INET
        flags = socket.AI_NUMERICHOST | socket.AI_NUMERICSERV
        return [
            ResolveResult(
                hostname=host, host=address, port=port, family=family, proto=0, flags=flags
            )
        ]

    async def close(self) -> None:
        pass


async def _once_and_nowhere_else(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Left alone, aiohttp resends on a broken connection, and follows a WebSocket's redirect."""
    try:
        response = await send(request)
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
        raise NotDelivered from None
    except (aiohttp.ClientError, OSError):
        raise Interrupted from None
    upgrading = hdrs.UPGRADE in request.headers
    if upgrading and response.status != 101:
        raise NotUpgraded(response)
    if response.status == 101 and not upgrading:
        response.close()
        raise Interrupted
    return response
