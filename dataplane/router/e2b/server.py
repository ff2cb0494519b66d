"""Puts the E2B API together, and tells a control call from a call into a sandbox."""

import asyncio
import contextlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from urllib.parse import unquote

import msgspec
from aiohttp import hdrs, web
from aiohttp.http import HttpProcessingError

from api import (
    ApiError,
    Client,
    Key,
    MalformedObject,
    Sandbox,
    SandboxClaim,
    SandboxFork,
    SandboxKey,
    SandboxPolicy,
    SandboxSnapshot,
    SandboxTemplate,
    SandboxWarmPool,
)
from api.sandboxes.snapshot import USE_VERB
from controller import Permission
from controller.process.preflight import MISSING_CRD_REMEDY, check_kinds, check_permissions
from dataplane.aiohttp_patches import send_continue
from dataplane.proxy.http import ProxyError, bad_request
from dataplane.router.auth import ACCESS_SUBRESOURCE, ACCESS_VERB, Caller, Peer
from dataplane.router.dispatcher import RequestState
from dataplane.router.e2b.access import Access, caller_name, signing_key
from dataplane.router.e2b.control import ROUTES, Call, Control, Handler, Reply
from dataplane.router.e2b.creation import Creator
from dataplane.router.e2b.errors import error_response, from_cluster
from dataplane.router.e2b.pausing import Pauser
from dataplane.router.e2b.sandboxd_calls import SandboxdCalls
from dataplane.router.e2b.snapshots import Snapshots
from dataplane.router.e2b.store import Store
from dataplane.router.e2b.traffic import ENVD_PORT, Traffic
from dataplane.router.http_proxy import HttpProxy, protocol_of
from dataplane.router.listener import HttpHandler
from dataplane.router.resolver import BackendResolver
from dataplane.router.sandboxd_client import SandboxdClient
from dataplane.router.settings import Settings
from dataplane.router.targets import parse_port, port_and_id_in

_READ = ("get", "list", "watch")
_READ_ONLY = (SandboxKey, SandboxWarmPool, SandboxTemplate)
_WRITTEN = (SandboxClaim, SandboxFork, SandboxSnapshot)
API_PERMISSIONS = [
    *(Permission(kind, *_READ) for kind in _READ_ONLY),
    *(Permission(kind, *_READ, "create", "patch", "delete") for kind in _WRITTEN),
    Permission(SandboxPolicy, "get"),
    # What admission demands of whoever asks for a copy
    Permission(SandboxSnapshot, USE_VERB),
    Permission(Sandbox, ACCESS_VERB, subresource=ACCESS_SUBRESOURCE),
]

_ROUTES = {re.compile(pattern): handler for pattern, handler in ROUTES.items()}
_NOT_SERVED = "This server does not serve that call. Templates are pools, made in the cluster."


class E2bServer:
    def __init__(self, client: Client, settings: Settings, resolver: BackendResolver) -> None:
        self._client, self._settings, self._resolver = client, settings, resolver
        self._store = Store(client, resolver.informers, settings.namespace or None)

    async def prepare(self) -> None:
        await check_kinds(self._client, [*_READ_ONLY, *_WRITTEN], MISSING_CRD_REMEDY)
        await check_permissions(self._client, API_PERMISSIONS, self._settings.namespace or None)
        home = self._settings.namespace or (await self._client.credentials.current()).namespace
        secret = await signing_key(self._client, Key(home, self._settings.api_secret))
        self._access = Access(self._store, secret)

    @contextlib.contextmanager
    def serving(self, proxy: HttpProxy, sandboxd: SandboxdClient) -> Iterator[HttpHandler]:
        store, access, domain = self._store, self._access, self._settings.api_domain
        calls = SandboxdCalls(proxy.dispatcher, sandboxd)
        proxy.dispatcher.is_paused = store.is_paused
        pauser = Pauser(store, self._resolver, calls)
        control = Control(store, access, Creator(store), Snapshots(store), pauser, calls, domain)
        try:
            yield _Requests(proxy, control, Traffic(store, access, pauser, proxy, domain)).handle
        finally:
            pauser.stop()


@dataclass(frozen=True)
class _Requests:
    proxy: HttpProxy
    control: Control
    traffic: Traffic

    async def handle(self, request: web.BaseRequest, peer: Peer) -> web.StreamResponse:
        with self.proxy.dispatcher.track(protocol_of(request), request.method, peer) as state:
            try:
                return await self._route(request, state)
            except ApiError as failure:
                error = from_cluster(failure)
            except MalformedObject:
                error = ProxyError(500, "Malformed", "An object in the cluster cannot be read.")
            except ProxyError as refusal:
                error = refusal
            state.fail(error)
            return await self.proxy.send(request, error_response(error))

    async def _route(self, request: web.BaseRequest, state: RequestState) -> web.StreamResponse:
        if not request.raw_path.startswith("/"):
            raise bad_request("The request's target must be a path.")
        headers = request.headers
        # First, so that no page can name another sandbox, or the API, from its own origin.
        if named := port_and_id_in(headers.get(hdrs.HOST, ""), self.control.domain):
            return await self.traffic.serve(request, state, named, by_host=True)
        sandbox_id = headers.get("e2b-sandbox-id", "")
        if sandbox_id or (request.path == "/files" and "signature" in request.query):
            port = parse_port(headers.get("e2b-sandbox-port", str(ENVD_PORT)))
            return await self.traffic.serve(request, state, (port, sandbox_id), by_host=False)
        is_probe = request.raw_path in ("/", "/health") and request.method in ("GET", "HEAD")
        reply = Reply(200, {"status": "ok"}) if is_probe else await self._control(request, state)
        state.status = reply.status
        response = web.Response(status=reply.status, headers=reply.headers)
        if reply.body is not None:
            response.body, response.content_type = (
                msgspec.json.encode(reply.body),
                "application/json",
            )
        return await self.proxy.send(request, response)

    async def _control(self, request: web.BaseRequest, state: RequestState) -> Reply:
        key = await self.control.access.by_key(request.headers.get("x-api-key", ""))
        state.caller = Caller(user=caller_name(key))
        handler, name = _handler_of(f"{request.method} {request.rel_url.raw_path}")
        retry_key, body = request.headers.get("idempotency-key", ""), await self._body(request)
        call = Call(key, name, body, request.query, retry_key, {"claim": name[:253]})
        try:
            reply = await handler(self.control, call)
            call.facts["status"] = reply.status
        except ProxyError as error:
            call.facts["status"] = error.status
            raise
        finally:  # it may have taken effect, however it ended
            if (log := self.proxy.dispatcher.audit_log) and request.method != "GET":
                who = {"user": state.caller.user, "peer": state.peer.address}
                log.write(handler.__name__, key.namespace, **who, **call.facts)
        return reply

    async def _body(self, request: web.BaseRequest) -> bytes:
        send_continue(request)
        try:
            async with asyncio.timeout(self.proxy.settings.client_timeout):
                return await request.read()
        except web.HTTPRequestEntityTooLarge:
            raise ProxyError(413, "BodyTooLarge", "A control call has 1 MiB at most.") from None
        except (TimeoutError, HttpProcessingError, web.RequestPayloadError):
            raise bad_request("The request's body is incomplete or malformed.") from None


def _handler_of(line: str) -> tuple[Handler, str]:
    for pattern, handler in _ROUTES.items():
        if found := pattern.fullmatch(line):
            return handler, unquote(found[1])
    raise ProxyError(501, "NotSupported", _NOT_SERVED)
