"""Puts the router together, runs it, and drains it."""

import asyncio
import contextlib
import socket

import structlog

from api import Client, Sandbox
from controller.builtin import MISSING_CRD_REMEDY
from controller.process.healthz import listen
from controller.process.preflight import (
    check_connection,
    check_kinds,
    check_permissions,
    retry_startup,
)
from controller.runtime.manager import first_cause
from dataplane.activity import ActivityReporter
from dataplane.program import Server, supervised
from dataplane.router.auth import REVIEW_PERMISSIONS, authorizer_for
from dataplane.router.directory import PERMISSIONS, Directory
from dataplane.router.front import Front
from dataplane.router.gate import Gate
from dataplane.router.grpc_client import LinkPool
from dataplane.router.grpc_proxy import GrpcProxy
from dataplane.router.http_client import new_session
from dataplane.router.http_proxy import HttpProxy
from dataplane.router.lookout import Lookout
from dataplane.router.metrics import RouterMetrics
from dataplane.router.settings import Settings
from dataplane.router.tls import server_tls

_BACKLOG = 1024
_LONGEST_STALL_MILLISECONDS = 2**31 - 1


class Router(Server):
    def __init__(self, settings: Settings) -> None:
        super().__init__()
        self._settings = settings
        self._tls = server_tls(settings)
        self._client = Client(settings.kubeconfig or None, timeout=30)
        self._authorizer = authorizer_for(settings, self._client)
        self._metrics = RouterMetrics()
        self._directory = Directory(self._client, settings, self._metrics)
        self._activities = ActivityReporter(self._client, settings.namespace or None)
        self._log = structlog.get_logger()

    async def run(self) -> None:
        try:
            async with self._client, contextlib.AsyncExitStack() as stack:
                await self.serve_endpoints(stack, self._settings, self._metrics)
                if not await self.unless_stopped(retry_startup(self._check_cluster)):
                    return
                async with asyncio.TaskGroup() as tasks:
                    watching = [
                        tasks.create_task(self._directory.informers.run()),
                        tasks.create_task(supervised(self._activities.run)),
                    ]
                    if await self.unless_stopped(self._until_synced()):
                        await self._serve_sandboxes()
                    for task in watching:
                        task.cancel()
        except ExceptionGroup as group:
            raise first_cause(group) from None

    async def _until_synced(self) -> None:
        await self._directory.informers.wait_until_synced()
        await self._activities.settled.wait()

    async def _check_cluster(self) -> None:
        settings = self._settings
        await check_connection(self._client)
        await check_kinds(self._client, [Sandbox], MISSING_CRD_REMEDY)
        await check_permissions(self._client, PERMISSIONS, settings.namespace or None)
        # In the default mode, port-forwards work without this, and a token's 503 names the lack.
        if settings.authz_mode == "tokenreview":
            await check_permissions(self._client, REVIEW_PERMISSIONS, None)

    async def _serve_sandboxes(self) -> None:
        settings, links = self._settings, LinkPool(self._directory)
        gate = Gate(settings, self._authorizer, self._directory, self._metrics, self._activities)
        async with new_session(self._directory) as session, contextlib.AsyncExitStack() as stack:
            http = HttpProxy(settings, gate, session, self.stopping, draining=asyncio.Event())
            front = Front(settings, http, GrpcProxy(settings, gate, links), self._metrics)
            listener = await self._listen(front)
            for loop in (front.sweep, Lookout(self._directory, self._activities, session).run):
                stack.callback(asyncio.create_task(supervised(loop)).cancel)
            for clean_up in (links.close, front.abort, listener.close):
                stack.callback(clean_up)
            self.accepting.set()
            self._log.info("started", address=settings.bind_address)
            await self.stopping.wait()
            await asyncio.sleep(settings.shutdown_delay)
            await front.drain(settings.drain_timeout)
            self._log.info("stopped", connections_cut=len(front.connections))

    async def _listen(self, front: Front) -> asyncio.Server:
        listener = listen("sandboxes", self._settings.bind_address)
        if hasattr(socket, "TCP_USER_TIMEOUT"):
            # The kernel then drops a client that stops reading, whatever it speaks.
            stall = min(
                max(1, int(self._settings.client_timeout * 1000)), _LONGEST_STALL_MILLISECONDS
            )
            listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_USER_TIMEOUT, stall)
        return await asyncio.get_running_loop().create_server(
            front.new_connection,
            sock=listener,
            backlog=_BACKLOG,
            ssl=self._tls,
            ssl_handshake_timeout=self._settings.header_timeout if self._tls else None,
        )
