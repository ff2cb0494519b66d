"""HTTP/1.1 connections to pods."""

import asyncio
import functools
import socket

import aiohttp
from aiohttp import hdrs
from aiohttp.abc import AbstractResolver, ResolveResult
from aiohttp.client_proto import ResponseHandler
from yarl import URL

from dataplane.router.addressing import Target
from dataplane.router.answers import OneAnswerEach
from dataplane.router.directory import Directory
from dataplane.router.gate import DIAL_SECONDS, KEEPALIVE_SECONDS
from dataplane.router.refusal import NotDelivered
from dataplane.router.routes import Backend

BUFFER_BYTES = 128 * 1024
LONGEST_LINE_BYTES = 16 * 1024
MOST_HEADERS = 100


class Broke(Exception):
    """The request may have been delivered."""


class NotUpgraded(Exception):
    def __init__(self, answer: aiohttp.ClientResponse) -> None:
        self.answer = answer


def new_session(directory: Directory) -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        connector=_PodConnector(directory),
        timeout=aiohttp.ClientTimeout(sock_connect=DIAL_SECONDS),
        middlewares=(_once_and_nowhere_else,),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=(hdrs.ACCEPT, hdrs.ACCEPT_ENCODING, hdrs.CONTENT_TYPE, hdrs.USER_AGENT),
        auto_decompress=False,
        read_bufsize=BUFFER_BYTES,
        max_line_size=LONGEST_LINE_BYTES,
        max_field_size=LONGEST_LINE_BYTES,
    )


def url_of(backend: Backend, target: Target) -> URL:
    """The host is the pod's UID, so that a kept connection is never another pod's.

    The query goes in as part of the path, where nothing normalises it.
    """
    host = f"{backend.pod_uid}.pod"
    return URL.build(scheme="http", host=host, port=target.port, path=target.path, encoded=True)


class _PodConnector(aiohttp.TCPConnector):
    def __init__(self, directory: Directory) -> None:
        super().__init__(
            limit=0,
            resolver=_PodResolver(directory),
            use_dns_cache=False,
            keepalive_timeout=KEEPALIVE_SECONDS,
        )
        handler: type[ResponseHandler] = OneAnswerEach
        self._factory = functools.partial(handler, loop=asyncio.get_running_loop())


class _PodResolver(AbstractResolver):
    """Runs for each new connection."""

    def __init__(self, directory: Directory) -> None:
        self._directory = directory

    async def resolve(
        self, host: str, port: int = 0, family: socket.AddressFamily = socket.AF_INET
    ) -> list[ResolveResult]:
        address = await self._directory.address_to_dial(host.removesuffix(".pod"))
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
        answer = await send(request)
    except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError):
        raise NotDelivered from None
    except (aiohttp.ClientError, OSError):
        raise Broke from None
    upgrading = hdrs.UPGRADE in request.headers
    if upgrading and answer.status != 101:
        raise NotUpgraded(answer)
    if answer.status == 101 and not upgrading:
        answer.close()
        raise Broke
    return answer
