"""Calls into a sandbox: commands and files, cells, and its own ports."""

from dataclasses import dataclass

from aiohttp import BasicAuth, hdrs, web

from api import Key, SandboxKey
from api.clock import utc_now
from api.sandboxd import (
    COMMAND_ENV_HEADER,
    E2B_HEADER,
    E2B_PREFIX,
    INTERPRETER_PREFIX,
    command_env_header,
)
from api.sandboxes.command_env import command_env_of
from api.sandboxes.images import SANDBOXD_PORTS
from api.sandboxes.key import key_named_in
from dataplane import ports
from dataplane.proxy.http import ProxyError, bad_request
from dataplane.router.auth import Caller
from dataplane.router.browsers import Sessions, require_own_page
from dataplane.router.dispatcher import RequestState
from dataplane.router.e2b.access import ACCESS, TOKEN, TRAFFIC, Access, caller_name
from dataplane.router.e2b.errors import not_running, refused
from dataplane.router.e2b.pausing import Pauser
from dataplane.router.e2b.records import Held, Record
from dataplane.router.e2b.sandboxd_calls import target_in
from dataplane.router.e2b.store import Store
from dataplane.router.errors import unauthenticated
from dataplane.router.http_proxy import Exchange, HttpProxy
from dataplane.router.targets import Target

ENVD_PORT, _INTERPRETER_PORT = 49983, 49999

_PREFIXES = {ENVD_PORT: E2B_PREFIX, _INTERPRETER_PORT: INTERPRETER_PREFIX}
_ACCESS_HEADER, _TRAFFIC_HEADER = "x-access-token", "e2b-traffic-access-token"
_PARAMETER = "sandbox_token"


def link_to(held: Held, port: int, domain: str, token: str) -> str:
    if not domain:
        raise refused("This API has no domain, so ports have no hosts. See --api-domain.")
    if port in (*SANDBOXD_PORTS, *_PREFIXES):
        raise _reserved(port)
    return f"{'https' if _has_tls(domain) else 'http'}://{port}-{held.id}.{domain}/?{_PARAMETER}={token}"


def _has_tls(domain: str) -> bool:
    return domain.partition(":")[0].rpartition(".")[2] != "localhost"


def _reserved(port: int) -> ProxyError:
    return refused(f"Port {port} is the sandbox runtime's own. Start your server on another.")


@dataclass(frozen=True)
class Traffic:
    store: Store
    access: Access
    pauser: Pauser
    proxy: HttpProxy
    domain: str

    async def serve(
        self, request: web.BaseRequest, state: RequestState, named: tuple[int, str], by_host: bool
    ) -> web.StreamResponse:
        port, sandbox_id = named
        if port in SANDBOXD_PORTS:
            raise _reserved(port)
        try:
            if port in _PREFIXES:
                return await self._to_runtime(request, state, port, sandbox_id)
            return await self._to_server(request, state, port, sandbox_id, by_host)
        except ProxyError as error:
            if error.reason == "Unreachable" and port not in _PREFIXES:
                raise ProxyError(502, error.reason, f"The port is not open: {port}") from None
            raise not_running() if error.status in (404, 410) else error from None

    async def _to_runtime(
        self, request: web.BaseRequest, state: RequestState, port: int, sandbox_id: str
    ) -> web.StreamResponse:
        route, headers = request.rel_url.raw_path, request.headers
        if port == ENVD_PORT and route == "/files" and "signature" in request.query:
            operation = "read" if request.method in ("GET", "HEAD") else "write"
            held, key = await self.access.by_signature(
                request.query, operation, sandbox_id, state.peer.address
            )
        elif port != ENVD_PORT and route.startswith("/contexts") and _ACCESS_HEADER not in headers:
            token = headers.get(_TRAFFIC_HEADER, "")  # the SDKs send no other for these
            held, key = await self.access.by_token(token, sandbox_id, TRAFFIC)
        else:
            held, key = await self.access.by_token(
                headers.get(_ACCESS_HEADER, ""), sandbox_id, ACCESS
            )
        held = await self._running(held, may_resume=route != "/health")
        try:  # from the claim, which its Sandbox may lag
            variables = command_env_header(command_env_of(held.claim))
        except ValueError as error:
            raise bad_request(str(error)) from None
        state.own_headers = {E2B_HEADER: "true", COMMAND_ENV_HEADER: variables}
        # It names the Unix user. Anything else there may be an ingress's login.
        login = headers.get(hdrs.AUTHORIZATION, "")
        state.authorization = login if _is_only_a_name(login) else ""
        target = target_in(held, ports.SANDBOXD_REST, _PREFIXES[port] + request.raw_path)
        return await self._forward(request, state, target, key, None)

    async def _to_server(
        self,
        request: web.BaseRequest,
        state: RequestState,
        port: int,
        sandbox_id: str,
        by_host: bool,
    ) -> web.StreamResponse:
        # The prefix keeps another sandbox's page from setting it for the whole domain.
        secure = _has_tls(self.domain)
        sessions = Sessions(f"{'__Host-' * secure}{_PARAMETER}", _PARAMETER, secure)
        token, key = request.headers.get(_TRAFFIC_HEADER), None
        cached = self.store.cached(sandbox_id)
        if token or not by_host:
            held, key = await self.access.by_token(token or "", sandbox_id, TRAFFIC)
        elif (offered := sessions.offered_token(asked := _as_asked(request, port)))[0]:
            await self.access.by_token(offered[0], sandbox_id, str(port))
            return await self.proxy.redirect(
                request, state, sessions.opening_headers(offered[0], asked, offered[1])
            )
        elif cached and cached.record.public:
            held = cached
        elif token := sessions.token(request.headers):
            require_own_page(request.headers, request.method)
            held, key = await self.access.by_token(token, sandbox_id, str(port))
        else:
            raise unauthenticated("This port is private. Open a link to it, or send its token.")
        held = await self._running(held, may_resume=True)
        login = request.headers.get(hdrs.AUTHORIZATION, "")
        state.authorization = "" if _is_ours(login.rpartition(" ")[2]) else login
        target = target_in(held, port, request.raw_path)._replace(by_host=True)
        return await self._forward(request, state, target, key, sessions)

    async def _forward(
        self,
        request: web.BaseRequest,
        state: RequestState,
        target: Target,
        key: SandboxKey | None,
        sessions: Sessions | None,
    ) -> web.StreamResponse:
        # A server in the sandbox may have credentials of its own by these names.
        shared = (_ACCESS_HEADER, "x-api-key")
        ours = [name for name in shared if any(map(_is_ours, request.headers.getall(name, ())))]
        self.proxy.dispatcher.enter(state, target, Caller(user=caller_name(key) if key else ""))
        return await Exchange(
            self.proxy, request, state, sessions, (_TRAFFIC_HEADER, *ours)
        ).forward()

    async def _running(self, held: Held, *, may_resume: bool) -> Held:
        """Another replica may just have bound or resumed it."""
        if held.record.paused or not held.claim.sandbox_key:
            held = await self.store.get(held.claim.key)
        if not held.record.paused:
            return held
        if not (may_resume and held.record.auto_resume and held.record.paused.frozen):
            raise not_running(" running: it is paused, so connect to it first")

        def resumed(record: Record) -> Record:
            return record.running_for(record.timeout, utc_now()) if record.paused else record

        return await self.pauser.resume(held, resumed, keep_memory=True)


def _as_asked(request: web.BaseRequest, port: int) -> Target:
    return Target(Key("", ""), port, request.raw_path, by_host=True)


def _is_ours(credential: str) -> bool:
    return bool(TOKEN.fullmatch(credential) or key_named_in(credential))


def _is_only_a_name(authorization: str) -> bool:
    try:
        return not BasicAuth.decode(authorization).password
    except ValueError:
        return False
