"""`sandbox-router`: puts the router together, runs it, and drains it."""

import asyncio
import contextlib
import functools
import os
import socket
import ssl
import sys
from collections.abc import Callable, Sequence

from api import Client, Sandbox
from controller.process.healthz import listen
from controller.process.preflight import (
    MISSING_CRD_REMEDY,
    check_connection,
    check_kinds,
    check_permissions,
    retry_startup,
)
from controller.process.program import run_program
from dataplane.activity import ActivityReporter
from dataplane.proxy.connections import BACKLOG, drain
from dataplane.proxy.server import Server, supervised
from dataplane.router.auth import REVIEW_PERMISSIONS, Authorizer
from dataplane.router.copier import Copier
from dataplane.router.detections import Detections
from dataplane.router.dispatcher import Dispatcher
from dataplane.router.e2b.server import E2bServer
from dataplane.router.freezing import IdleFreezer
from dataplane.router.grpc_proxy import GrpcProxy, Http2Pool
from dataplane.router.http_client import new_session
from dataplane.router.http_proxy import HttpProxy
from dataplane.router.job_prober import JobProber
from dataplane.router.listener import Connection, Listener
from dataplane.router.metrics import RouterMetrics
from dataplane.router.reloading import server_tls
from dataplane.router.resolver import PERMISSIONS, BackendResolver
from dataplane.router.sandboxd_client import SandboxdClient
from dataplane.router.settings import FLAGS, Settings, read_settings
from dataplane.router.usage import UsageMeter
from workqueue import Clock

_MAX_STALL_MILLISECONDS = 2**31 - 1


class Router(Server[Settings]):
    """The router's process. It accepts no connection until its caches have synced."""

    def __init__(self, settings: Settings, clock: Clock | None = None) -> None:
        self._metrics, self._clock = RouterMetrics(), clock or Clock()
        super().__init__(settings, self._metrics)
        self._tls = server_tls(settings)
        self._client = Client(settings.kubeconfig or None, timeout=30)
        self._authorizer = Authorizer(settings, self._client)
        self._resolver = BackendResolver(self._client, settings, self._metrics)
        self._activities = ActivityReporter(self._client, settings.namespace or None, clock)
        has_api = settings.api_bind_address
        self._api = E2bServer(self._client, settings, self._resolver) if has_api else None

    async def serve(self) -> None:
        async with self._client:
            if not await self.unless_stopped(retry_startup(self._check_cluster)):
                return
            async with asyncio.TaskGroup() as tasks:
                watching = [
                    tasks.create_task(self._resolver.informers.run()),
                    tasks.create_task(supervised(self._activities.run)),
                ]
                if await self.unless_stopped(self._until_synced()):
                    await self._serve_sandboxes()
                for task in watching:
                    task.cancel()

    async def _until_synced(self) -> None:
        await self._resolver.informers.wait_until_synced()
        await self._activities.settled.wait()

    async def _check_cluster(self) -> None:
        settings = self._settings
        await check_connection(self._client)
        await check_kinds(self._client, [Sandbox], MISSING_CRD_REMEDY)
        await check_permissions(self._client, PERMISSIONS, settings.namespace or None)
        # In the default mode, port-forwards work without this, and a token's 503 names the lack.
        if settings.authz_mode == "tokenreview":
            await check_permissions(self._client, REVIEW_PERMISSIONS, None)
        if self._api:
            await self._api.prepare()

    async def _serve_sandboxes(self) -> None:
        settings, pool = self._settings, Http2Pool(self._resolver)
        async with new_session(self._resolver) as session, contextlib.AsyncExitStack() as stack:
            sandboxd = SandboxdClient(self._resolver, session)
            freezer = IdleFreezer(self._resolver, self._activities, sandboxd, self._clock)
            stack.callback(freezer.stop)
            stack.callback(Detections(self._client, self._resolver, sandboxd, self._metrics).stop)
            dispatcher = Dispatcher(
                settings, self._authorizer, self._resolver, self._metrics, self._activities, freezer
            )
            http = HttpProxy(settings, dispatcher, session, self.stopping, draining=asyncio.Event())
            listener, grpc = (
                Listener(settings, self._metrics),
                GrpcProxy(settings, dispatcher, pool),
            )
            stack.callback(pool.close)
            stack.callback(listener.abort)
            if self._api:
                handle = stack.enter_context(self._api.serving(http, sandboxd))
                connection = functools.partial(Connection, listener, handle, None)
                api = await self._listen("the API", settings.api_bind_address, connection, None)
                stack.callback(api.close)
            connection = functools.partial(Connection, listener, http.handle, grpc)
            server = await self._listen("sandboxes", settings.bind_address, connection, self._tls)
            stack.callback(server.close)
            prober = JobProber(self._resolver, self._activities, session)
            copier = Copier(self._client, settings.namespace or None, sandboxd, self._activities)
            loops = [listener.sweep, prober.run, copier.run]
            if settings.audit:
                loops.append(UsageMeter(self._client, settings, self._resolver, self._metrics).run)
            for loop in loops:
                stack.callback(asyncio.create_task(supervised(loop)).cancel)
            await self.accept_until_stopped()
            http.draining.set()
            await drain(listener.connections, settings.drain_timeout)

    async def _listen(
        self,
        purpose: str,
        address: str,
        connection: Callable[[], Connection],
        tls: ssl.SSLContext | None,
    ) -> asyncio.Server:
        sock = listen(purpose, address)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # The kernel then drops a client that stops reading, whatever it speaks.
            stall = min(max(1, int(self._settings.client_timeout * 1000)), _MAX_STALL_MILLISECONDS)
            sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stall)
        return await asyncio.get_running_loop().create_server(
            connection,
            sock=sock,
            backlog=BACKLOG,
            ssl=tls,
            ssl_handshake_timeout=self._settings.header_timeout if tls else None,
        )


def main(arguments: Sequence[str] | None = None) -> int:
    return run_program(FLAGS, lambda line: Router(read_settings(line.given, os.environ)), arguments)


if __name__ == "__main__":
    sys.exit(main())
