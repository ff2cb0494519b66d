"""Puts the gateway together, runs it, and drains it."""

import asyncio
import contextlib
from typing import Any

import structlog

from api import Pod, Resource, SandboxPolicy, Selector, SetupError
from api.client.kubeconfig import own_namespace
from api.sandboxes import names
from controller import Manager, Permission
from controller.builtin import MISSING_CRD_REMEDY
from controller.process.healthz import listen
from controller.process.preflight import check_connection, retry_startup
from controller.runtime.manager import first_cause
from dataplane.activity import ACTIVITY_PERMISSIONS, ActivityReporter
from dataplane.egress.addresses import Addresses
from dataplane.egress.channels import BUFFER_BYTES
from dataplane.egress.credentials import GUARD_KINDS, Vault
from dataplane.egress.decisions import Journal
from dataplane.egress.front import Front
from dataplane.egress.identity import BoundClaim, Identities, OwnedSandbox
from dataplane.egress.judge import Judge
from dataplane.egress.keyring import Keyring
from dataplane.egress.metrics import EgressMetrics
from dataplane.egress.publisher import OURS, Published, Publisher, egress_policies
from dataplane.egress.secrets import CredentialSecrets
from dataplane.egress.session import Services
from dataplane.egress.settings import Settings
from dataplane.program import Server, supervised
from informers import Change

_CALLERS: tuple[type[Resource], ...] = (Pod, OwnedSandbox, BoundClaim)
_DECIDING: tuple[type[Resource], ...] = (Pod, BoundClaim, SandboxPolicy, *GUARD_KINDS)
_BACKLOG = 1024
_SECRETS_SECONDS = 60


class Gateway(Server):
    def __init__(self, settings: Settings, addresses: Addresses | None = None) -> None:
        super().__init__()
        self._settings, self._metrics = settings, EgressMetrics()
        self._home = settings.home_namespace or own_namespace() or settings.namespace
        self._manager = manager = Manager(
            settings.kubeconfig or None,
            namespace=settings.namespace or None,
            selectors={
                Pod: Selector.parse(names.POLICY),
                **dict.fromkeys((Published, *GUARD_KINDS), Selector.of(OURS)),
            },
            drain_seconds=2,
            missing_crd_remedy=MISSING_CRD_REMEDY,
        )
        self._secrets = CredentialSecrets(manager.client, manager.cache)
        vault = Vault(manager.cache, self._secrets)
        self._keyring = Keyring(manager.client, self._home, settings.ca_lifetime)
        self._publisher = Publisher(manager.client, self._home, self._keyring, vault)
        manager.add(self._publisher.controller(also_cached=_CALLERS))
        self._activities = ActivityReporter(manager.client, settings.namespace or None)
        services = Services(
            settings,
            Identities(manager.cache),
            Judge(vault, settings.max_requests_per_second),
            Journal(self._metrics, vault.was_guarded),
            self._keyring,
            addresses or Addresses(settings.private_cidrs, settings.blocked_cidrs),
            self._activities,
        )
        self._front = Front(services)
        for kind in _DECIDING:
            manager.cache.track(kind).subscribe(self._note_edit)
        self._secrets.subscribe(self._note_secrets)
        self._metrics.connections.set_function(lambda: len(self._front.sessions))
        self._metrics.authority_expiry.set_function(lambda: self._keyring.expires_at)

    def permissions(self) -> list[Permission]:
        """Where it watches. It also needs its own Service and Secret, and SECRET_PERMISSION."""
        return [*self._manager.permissions(), *ACTIVITY_PERMISSIONS]

    async def run(self) -> None:
        try:
            async with contextlib.AsyncExitStack() as stack:
                await self.serve_endpoints(stack, self._settings, self._metrics)
                await stack.enter_async_context(self._manager.client)
                if not await self.unless_stopped(retry_startup(self._prepare)):
                    return
                async with asyncio.TaskGroup() as tasks:
                    tasks.create_task(self._manager.run(handle_signals=False))
                    loops = (self._publisher.keep_fresh, self._front.sweep, self._activities.run)
                    chores = [tasks.create_task(supervised(loop)) for loop in loops]
                    chores.append(tasks.create_task(self._secrets.run()))
                    if await self.unless_stopped(self._until_synced()):
                        await self._serve_sandboxes()
                    self._manager.stop()
                    for chore in chores:
                        chore.cancel()
        except ExceptionGroup as group:
            raise first_cause(group) from None

    async def _prepare(self) -> None:
        client = self._manager.client
        if not self._home:
            raise SetupError(
                "outside a cluster it has no namespace of its own", "Pass --home-namespace."
            )
        await check_connection(client)
        await self._publisher.refresh()

    async def _until_synced(self) -> None:
        """In a rolling update, the old replicas serve until this one has its Secrets too."""
        await self._manager.working.wait()
        await self._secrets.wait_until_readable(_SECRETS_SECONDS)
        self._publisher.may_report.set()

    async def _serve_sandboxes(self) -> None:
        settings, log = self._settings, structlog.get_logger()
        listener = await asyncio.start_server(
            self._front.serve,
            sock=listen("sandboxes", settings.bind_address),
            backlog=_BACKLOG,
            limit=BUFFER_BYTES,
        )
        try:
            self.accepting.set()
            log.info("started", address=settings.bind_address)
            await self.stopping.wait()
            await asyncio.sleep(settings.shutdown_delay)
            listener.close()
            await self._front.drain(settings.drain_timeout)
            log.info("stopped", connections_cut=len(self._front.sessions))
        finally:
            listener.close()
            await self._front.cut_all()

    def _note_edit(self, change: Change[Any]) -> None:
        if change.old:
            self._front.note_edit(change.old.namespace)

    def _note_secrets(self, namespace: str) -> None:
        self._front.note_edit(namespace)
        self._manager.enqueue(SandboxPolicy, egress_policies(namespace, self._manager.cache))
