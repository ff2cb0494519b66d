"""A proxy in front of the real API server, which records requests and injects faults."""

import asyncio
import contextlib
import json
import secrets
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, Literal, NamedTuple, TypeAlias, TypeVar

import aiohttp
from aiohttp import web
from yarl import URL

from api import Resource
from api.client.client import collection_path
from api.client.credentials import Credentials
from api.client.watch import LineSplitter

_LARGEST_BODY_BYTES = 8 * 1024 * 1024
_POLL_SECONDS = 0.1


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
    user: str = ""
    """Whom it impersonates, if anyone."""
    received: float = field(default_factory=time.monotonic)
    code: int | None = None
    """The API server's status code, if the request reached it."""

    def __post_init__(self) -> None:
        parts = self.url.parts[3 if self.url.path.startswith("/api/") else 4 :]
        self.namespace = ""
        if len(parts) > 2 and parts[0] == "namespaces":
            self.namespace, parts = parts[1], parts[2:]
        self.group = self.url.parts[2] if self.url.path.startswith("/apis/") else ""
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
        return (self.group, self.plural) == (kind.info.group, kind.info.plural)

    def json(self) -> Any:
        return json.loads(self.body)

    def __str__(self) -> str:
        return f"{self.method} {'/'.join(filter(None, [self.plural, self.subresource]))}"


Forward: TypeAlias = Callable[[], Awaitable[Reply]]
# Decides what a request gets. It may forward it, and None breaks the connection.
Fault: TypeAlias = Callable[[Forward], Awaitable[Reply | None]]


class Delivery(NamedTuple):
    """What a watcher gets in place of an event, and what its connection does next."""

    data: bytes
    then: Literal["go on", "hang up", "go silent"] = "go on"


# Gets one event of a watch, with its newline. Later events wait until it returns.
EventFault: TypeAlias = Callable[[bytes], Awaitable[Delivery]]
F = TypeVar("F", Fault, EventFault)


@dataclass
class Rule(Generic[F]):
    matches: Callable[[Call], bool]
    fault: F
    remaining: float
    fired: asyncio.Event = field(default_factory=asyncio.Event)

    def cancel(self) -> None:
        self.remaining = 0


class _Hold(NamedTuple):
    after_version: int
    released: asyncio.Event


@dataclass
class _Watch:
    call: Call
    request: web.Request
    response: web.StreamResponse
    stalled: bool = False

    @property
    def connected(self) -> bool:
        return self.request.transport is not None and not self.request.transport.is_closing()


class Proxy:
    """Records a controller's requests in `calls`, and injects faults into them.

    Whatever no rule matches goes to the real API server unchanged, and watch events keep their
    order. It listens on loopback, and admits only the token in `kubeconfig`.
    """

    def __init__(self, upstream: Path, kubeconfig: Path) -> None:
        self.kubeconfig = kubeconfig
        """Reaches the API server through this proxy, as an administrator."""
        self.calls: list[Call] = []
        self._held: dict[tuple[str, str], _Hold] = {}
        self._credentials = Credentials(upstream)
        self._rules: list[Rule[Fault]] = []
        self._event_rules: list[Rule[EventFault]] = []
        self._watches: list[_Watch] = []
        self._handlers: set[asyncio.Task[Any]] = set()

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
                for handler in self._handlers:  # those whose client has gone are still there
                    handler.cancel()
                await asyncio.gather(*self._handlers, return_exceptions=True)
                self.kubeconfig.unlink(missing_ok=True)

    @property
    def writes(self) -> list[Call]:
        return [call for call in self.calls if call.is_write]

    @property
    def watched(self) -> set[str]:
        """The plurals with a watch that is open and flowing."""
        return {w.call.plural for w in self._watches if w.connected and not w.stalled}

    def inject(
        self, matches: Callable[[Call], bool], fault: Fault, times: float = 1
    ) -> Rule[Fault]:
        """Apply `fault` to the next requests that match. `times` may be `math.inf`."""
        self._rules.append(rule := Rule(matches, fault, times))
        return rule

    def inject_event(
        self, matches: Callable[[Call], bool], fault: EventFault, times: float = 1
    ) -> Rule[EventFault]:
        """Apply `fault` to the next events of the watches that match."""
        self._event_rules.append(rule := Rule(matches, fault, times))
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
        """Let caches of this kind fall behind, until the block ends.

        Earlier changes still arrive, so what a cache misses does not depend on its speed.
        """
        held = (kind.info.group, kind.info.plural)
        hold = self._held.setdefault(held, _Hold(await self._latest_version(kind), asyncio.Event()))
        try:
            yield
        finally:
            self._held.pop(held, None)
            hold.released.set()

    def is_holding(self, kind: type[Resource]) -> bool:
        return (kind.info.group, kind.info.plural) in self._held

    async def end_watches(self, kind: type[Resource], last_bytes: bytes = b"") -> int:
        """Break the open watches of a kind, losing any held events. Return how many there were."""
        watches = [watch for watch in self._watches if watch.call.is_for(kind)]
        for watch in watches:
            with contextlib.suppress(ConnectionError):
                await watch.response.write(last_bytes)
            _hang_up(watch.request)
        return len(watches)

    async def _handle(self, request: web.Request) -> web.StreamResponse:
        if handler := asyncio.current_task():
            self._handlers.add(handler)
            handler.add_done_callback(self._handlers.discard)
        if request.headers.get("Authorization") != f"Bearer {self._token}":
            return web.json_response({"message": "Unauthorized", "code": 401}, status=401)
        try:
            content_type = request.headers.get("Content-Type", "application/json")
            user = request.headers.get("Impersonate-User", "")
            call = Call(request.method, request.rel_url, await request.read(), content_type, user)
            self.calls.append(call)
            if fault := _fault_for(call, self._rules):
                reply = await fault(lambda: self._forward(call))
            elif call.is_watch:
                return await self._stream(call, request)
            else:
                reply = await self._forward(call)
        except (aiohttp.ClientError, ConnectionError):
            reply = None
        if reply is None:
            _hang_up(request)
            return web.Response()
        return _response(reply)

    async def _send(self, call: Call) -> aiohttp.ClientResponse:
        login = await self._credentials.current()
        headers = {"Content-Type": call.content_type, "Accept-Encoding": "identity"}
        response = await self._session.request(
            call.method,
            URL(f"{login.server}{call.url}", encoded=True),
            data=call.body or None,
            headers=headers | ({"Impersonate-User": call.user} if call.user else {}),
            ssl=login.tls,
        )
        call.code = response.status
        return response

    async def _forward(self, call: Call) -> Reply:
        async with await self._send(call) as response:
            return await _reply_of(response)

    async def _latest_version(self, kind: type[Resource]) -> int:
        url = URL(collection_path(kind.info, None)).with_query(limit=1)
        with contextlib.suppress(aiohttp.ClientError, ConnectionError):
            reply = await self._forward(Call("GET", url, b"", "application/json"))
            return _version_of(json.loads(reply.body)) or 0
        return 0

    async def _stream(self, call: Call, request: web.Request) -> web.StreamResponse:
        async with await self._send(call) as upstream:
            if upstream.status != 200:
                return _response(await _reply_of(upstream))
            watch = _Watch(call, request, web.StreamResponse())
            await watch.response.prepare(request)
            self._watches.append(watch)
            splitter = LineSplitter()
            try:
                async for chunk in upstream.content.iter_any():
                    for line in splitter.feed(chunk):
                        await self._pass_on(line + b"\n", watch)
            finally:
                self._watches = [other for other in self._watches if other is not watch]
        return watch.response

    async def _pass_on(self, event: bytes, watch: _Watch) -> None:
        call = watch.call
        while (hold := self._held.get((call.group, call.plural))) and _is_held(event, hold):
            await hold.released.wait()
        fault = _fault_for(call, self._event_rules)
        if fault is None:
            await watch.response.write(event)
            return
        watch.stalled = True
        data, then = await fault(event)
        await watch.response.write(data)
        while then == "go silent" and watch.connected:  # noqa: ASYNC110 (nothing signals it)
            await asyncio.sleep(_POLL_SECONDS)
        if then != "go on":
            raise ConnectionResetError
        watch.stalled = False


def _fault_for(call: Call, rules: list[Rule[F]]) -> F | None:
    for rule in rules:
        if rule.remaining and rule.matches(call):
            rule.remaining -= 1
            rule.fired.set()
            return rule.fault
    return None


def _is_held(event: bytes, hold: _Hold) -> bool:
    version = _version_of(json.loads(event)["object"])
    return version is None or version > hold.after_version


def _version_of(obj: dict[str, Any]) -> int | None:
    """An error has none."""
    version = obj.get("metadata", {}).get("resourceVersion")
    return int(version) if version else None


async def _reply_of(response: aiohttp.ClientResponse) -> Reply:
    return Reply(response.status, await response.read(), response.headers.get("Retry-After"))


def _response(reply: Reply) -> web.Response:
    headers = {"Retry-After": reply.retry_after} if reply.retry_after else None
    return web.Response(status=reply.code, body=reply.body, headers=headers)


def _hang_up(request: web.Request) -> None:
    if request.transport is not None:
        request.transport.close()
