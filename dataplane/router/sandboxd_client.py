"""The calls that the router makes to a sandbox's sandboxd for itself. It trusts no response."""

import contextlib
import socket
from collections.abc import AsyncIterator
from dataclasses import dataclass

import aiohttp
import msgspec

from api.sandboxd import E2B_HEADER, E2B_PREFIX
from dataplane import ports
from dataplane.router.dialer import open_stream
from dataplane.router.errors import Declined, NotDelivered
from dataplane.router.http_client import Interrupted, url_of
from dataplane.router.resolver import Backend, BackendResolver
from dataplane.router.targets import Target

UNREACHABLE = (OSError, Interrupted, NotDelivered, aiohttp.ClientError)

_LARGEST_RESPONSE_BYTES = 4096
_LONGEST_MESSAGE = 400
_PASSING = (410, 429, 503)
_CAUSES = {
    401: "its sandboxd demands a token, which the router lacks",
    404: "it lacks this release's sandboxd",
}


class _Error(msgspec.Struct):
    message: str


class Refusal(Exception):
    def __init__(self, status: int, body: bytes = b"") -> None:
        said = f"its sandboxd responded with {status}"
        with contextlib.suppress(ValueError, RecursionError):
            said = msgspec.json.decode(body, type=_Error).message[:_LONGEST_MESSAGE]
        super().__init__(_CAUSES.get(status, said))
        self.may_pass = status in _PASSING


@dataclass(frozen=True)
class SandboxdClient:
    """Each method raises Refusal, or one of UNREACHABLE."""

    resolver: BackendResolver
    session: aiohttp.ClientSession

    @contextlib.asynccontextmanager
    async def request(
        self, backend: Backend, method: str, path: str, body: object = None
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        url = url_of(backend, Target(backend.sandbox, ports.SANDBOXD_REST, path))
        data = None if body is None else msgspec.json.encode(body)
        headers = {E2B_HEADER: "true"} if path.startswith(E2B_PREFIX) else None
        async with self.session.request(
            method, url, data=data, headers=headers, allow_redirects=False
        ) as response:
            if response.status not in (200, 204):
                raise Refusal(response.status, await _start_of(response, _LARGEST_RESPONSE_BYTES))
            yield response

    async def call(
        self, backend: Backend, method: str, path: str, most: int = _LARGEST_RESPONSE_BYTES
    ) -> bytes:
        async with self.request(backend, method, path) as response:
            return await _start_of(response, most)

    async def stream(self, backend: Backend, path: str) -> socket.socket:
        """A connection that carries bare bytes from here on."""
        address = await self.resolver.address_to_dial(backend.pod_uid)
        head = f"POST {path} HTTP/1.1\r\nHost: sandboxd\r\n\r\n"
        try:
            return await open_stream(address, ports.SANDBOXD_REST, head)
        except Declined as declined:
            raise Refusal(declined.status) from None


async def _start_of(response: aiohttp.ClientResponse, most: int) -> bytes:
    body = b""
    while chunk := await response.content.read(most - len(body)):
        body += chunk
    return body
