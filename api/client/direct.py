"""Sends a write on a pooled connection, without aiohttp's session.

The session prepares for redirects, cookies, tracing and streamed bodies, which was a seventh of a
claim's CPU. aiohttp still connects, writes the head, and parses the response.
"""

import asyncio
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import aiohttp
from aiohttp.http import StreamWriter
from yarl import URL

from api.client.kubeconfig import Login

_LARGE_BODY_BYTES = 2**16


class Response(NamedTuple):
    status: int
    headers: Mapping[str, str]
    body: bytes


class DirectSender:
    """For one login that has no proxy. It never sends a request twice."""

    def __init__(self, session: aiohttp.ClientSession, login: Login) -> None:
        assert session.connector is not None
        self.login, self._connector = login, session.connector
        self.url = URL(login.server, encoded=True)
        self._prefix = self.url.raw_path.rstrip("/")
        # Never sent: it tells the connector where to connect, and has the usual headers.
        self._destination = aiohttp.ClientRequest(
            "GET",
            self.url,
            headers=session.headers,
            loop=asyncio.get_running_loop(),
            ssl=login.tls,
            server_hostname=login.tls_server_name,
        )

    async def send(
        self,
        method: str,
        target: str,
        headers: Iterable[tuple[str, str]],
        body: bytes,
        timeout: aiohttp.ClientTimeout,
        check: Callable[[], None] | None,
    ) -> Response:
        """`check` runs just before the bytes leave, since connecting can take seconds."""
        head, own = self._destination.headers.copy(), [*headers]
        for name, _ in own:
            head.popall(name, None)
        head.extend([*own, ("Content-Length", str(len(body)))])
        async with asyncio.timeout(timeout.total):
            connection = await self._connector.connect(self._destination, [], timeout)
            try:
                protocol = connection.protocol
                assert protocol is not None
                protocol.set_response_params(read_until_eof=True)
                writer = StreamWriter(protocol, asyncio.get_running_loop())
                await writer.write_headers(f"{method} {self._prefix}{target} HTTP/1.1", head)
                if check:
                    check()
                # Not drained: the server may refuse a large body, and never read the rest.
                await writer.write(body, drain=False)
                message, payload = await protocol.read()
                while message.code < 200:
                    message, payload = await protocol.read()
                response = Response(message.code, message.headers, await payload.read())
            except BaseException:
                _abort(connection)
                raise
        if response.status >= 300 and len(body) > _LARGE_BODY_BYTES:
            _abort(connection)  # or the next request might wait behind the unread rest
        else:
            connection.release()
        return response


def _abort(connection: aiohttp.connector.Connection) -> None:
    """Closing alone would go on sending a write that its caller has given up."""
    if connection.transport:
        connection.transport.abort()
    connection.close()
