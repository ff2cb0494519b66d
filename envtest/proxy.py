"""A proxy in front of the real API server, which records requests and injects faults."""

import asyncio
import collections
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import aiohttp
from aiohttp import web
from yarl import URL

from api import Resource
from api.client.credentials import Credentials
from api.client.watch import LineSplitter

_LARGEST_BODY_BYTES = 8 * 1024 * 1024


class Reply(NamedTuple):
    code: int
    body: bytes
    retry_after: str | None = None


@dataclass
class Call:
    """One request, as the proxy received it."""

    method: str
    url: URL
    body: bytes
    content_type: str
    received: float = field(default_factory=time.monotonic)
    code: int | None = None
    """What the API server answered, if it was asked."""

    def __post_init__(self) -> None:
        parts = self.url.parts[3 if self.url.path.startswith("/api/") else 4 :]
        if len(parts) > 2 and parts[0] == "namespaces":
            parts = parts[2:]
        self.plural, self.name, self.subresource = (*parts, "", "", "")[:3]

    @property
    def is_watch(self) -> bool:
        return self.url.query.get("watch") == "true"

    @property
    def is_write(self) -> bool:
        """Whether it could change what is stored."""
        stores_nothing = self.plural.endswith("reviews") or "dryRun" in self.url.query
        return self.method != "GET" and not stores_nothing

    def is_for(self, kind: type[Resource]) -> bool:
        return self.plural == kind.info.plural

    def json(self) -> Any:
        return json.loads(self.body)

    def __str__(self) -> str:
        return f"{self.method} {'/'.join(filter(None, [self.plural, self.subresource]))}"


Forward: TypeAlias = Callable[[], Awaitable[Reply]]
# Decides what a request gets. It may forward it, and None breaks the connection.
Fault: TypeAlias = Callable[[Forward], Awaitable[Reply | None]]


@dataclass
class Rule:
    matches: Callable[[Call], bool]
    fault: Fault
    remaining: float
    fired: asyncio.Event = field(default_factory=asyncio.Event)

    def cancel(self) -> None:
        self.remaining = 0


class _Watch(NamedTuple):
    plural: str
    request: web.Request
    response: web.StreamResponse


class Proxy:
    def __init__(self, upstream: Path, kubeconfig: Path) -> None:
        self.kubeconfig = kubeconfig
        """Reaches the API server through this proxy, as an administrator."""
        self.calls: list[Call] = []
        self.held: set[str] = set()
        """The plurals whose events are being held."""
        self._credentials = Credentials(upstream)
        self._rules: list[Rule] = []
        self._watches: list[_Watch] = []
        self._released: dict[str, asyncio.Event] = collections.defaultdict(asyncio.Event)

    @contextlib.asynccontextmanager
    async def running(self) -> AsyncIterator["Proxy"]:
        app = web.Application(client_max_size=_LARGEST_BODY_BYTES)
        app.router.add_route("*", "/{path:.*}", self._handle)
        runner = web.AppRunner(app, access_log=None, shutdown_timeout=0.01)
        connector, timeout = aiohttp.TCPConnector(limit=0), aiohttp.ClientTimeout()
        async with aiohttp.ClientSession(connector=connector, timeout=timeout) as self._session:
            await runner.setup()
            try:
                await web.TCPSite(runner, "127.0.0.1", 0).start()
                self._server = f"http://127.0.0.1:{runner.addresses[0][1]}"
                self.rotate_token()
                yield self
            finally:
                await runner.cleanup()
                self.kubeconfig.unlink(missing_ok=True)

    @property
    def writes(self) -> list[Call]:
        return [call for call in self.calls if call.is_write]

    def inject(self, matches: Callable[[Call], bool], fault: Fault, times: float = 1) -> Rule:
        """Apply `fault` to the next requests that match. `times` may be `math.inf`."""
        self._rules.append(rule := Rule(matches, fault, times))
        return rule

    def rotate_token(self) -> None:
        """Write a new token into `kubeconfig`, and refuse the old one."""
        self._token = secrets.token_hex(16)
        config = {
            "current-context": "proxy",
            "contexts": [{"name": "proxy", "context": {"cluster": "proxy", "user": "proxy"}}],
            "clusters": [{"name": "proxy", "cluster": {"server": self._server}}],
            "users": [{"name": "proxy", "user": {"token": self._token}}],
        }
        draft = self.kubeconfig.with_suffix(".new")
        draft.write_text(json.dumps(config))
        draft.replace(self.kubeconfig)

    @contextlib.asynccontextmanager
    async def hold_events(self, kind: type[Resource]) -> AsyncIterator[None]:
        """Let caches of this kind fall behind, until the block ends."""
        plural = kind.info.plural
        self.held.add(plural)
        self._released[plural].clear()
        try:
            yield
        finally:
            self.held.discard(plural)
            self._released[plural].set()

    async def end_watches(self, kind: type[Resource], last_bytes: bytes = b"") -> int:
        """Break the open watches of a kind, losing any held events. Return how many there were."""
        watches = [watch for watch in self._watches if watch.plural == kind.info.plural]
        for watch in watches:
            with contextlib.suppress(ConnectionError):
                await watch.response.write(last_bytes)
            _hang_up(watch.request)
        return len(watches)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if request.headers.get("Authorization") != f"Bearer {self._token}":
            return web.json_response({"message": "Unauthorized", "code": 401}, status=401)
        try:
            content_type = request.headers.get("Content-Type", "application/json")
            call = Call(request.method, request.rel_url, await request.read(), content_type)
            self.calls.append(call)
            if rule := next((r for r in self._rules if r.remaining and r.matches(call)), None):
                rule.remaining -= 1
                rule.fired.set()
                reply = await rule.fault(lambda: self._forward(call))
            elif call.is_watch:
                return await self._stream(call, request)
            else:
                reply = await self._forward(call)
        except (aiohttp.ClientError, ConnectionError):
            reply = None
        if reply is None:
            _hang_up(request)
            return web.Response()
        headers = {"Retry-After": reply.retry_after} if reply.retry_after else None
        return web.Response(status=reply.code, body=reply.body, headers=headers)

    async def _send(self, call: Call) -> aiohttp.ClientResponse:
        login = await self._credentials.current()
        response = await self._session.request(
            call.method,
            URL(f"{login.server}{call.url}", encoded=True),
            data=call.body or None,
            headers={"Content-Type": call.content_type, "Accept-Encoding": "identity"},
            ssl=login.tls,
        )
        call.code = response.status
        return response

    async def _forward(self, call: Call) -> Reply:
        async with await self._send(call) as response:
            return Reply(
                response.status, await response.read(), response.headers.get("Retry-After")
            )

    async def _stream(self, call: Call, request: web.Request) -> web.StreamResponse:
        async with await self._send(call) as upstream:
            watch = _Watch(call.plural, request, web.StreamResponse(status=upstream.status))
            await watch.response.prepare(request)
            self._watches.append(watch)
            splitter = LineSplitter()
            try:
                async for chunk in upstream.content.iter_any():
                    for line in splitter.feed(chunk):
                        while call.plural in self.held:
                            await self._released[call.plural].wait()
                        await watch.response.write(line + b"\n")
            finally:
                self._watches = [other for other in self._watches if other is not watch]
        return watch.response


def _hang_up(request: web.Request) -> None:
    if request.transport is not None:
        request.transport.close()
