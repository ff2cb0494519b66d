"""`sandbox-egress`: puts the gateway together, runs it, and drains it."""

import asyncio
from collections.abc import Sequence
from typing import Any

from api import Key, Pod, Resource, SandboxPolicy, Selector, SetupError
from api.client.kubeconfig import own_namespace
from api.sandboxes import names
from api.sandboxes.egress import GATEWAY_AUTHORITY
from controller import Manager, Permission
from controller.process.healthz import listen
from controller.process.keyring import Keyring
from controller.process.preflight import MISSING_CRD_REMEDY, check_connection, retry_startup
from controller.process.program import run_program
from dataplane.activity import ACTIVITY_PERMISSIONS, ActivityReporter
from dataplane.egress.authenticator import Authenticator, BoundClaim, OwnedSandbox
from dataplane.egress.authorizer import Authorizer
from dataplane.egress.cluster_addresses import (
    SERVICE_PERMISSION,
    SERVICE_SELECTOR,
    AddressedService,
    ClusterAddresses,
)
from dataplane.egress.credentials import GUARD_KINDS, CredentialSecrets, CredentialStore
from dataplane.egress.decisions import DecisionLog, EgressMetrics
from dataplane.egress.listener import Listener
from dataplane.egress.origins import OriginResolver
from dataplane.egress.publisher import OURS, PublishedConfigMap, Publisher, egress_policies
from dataplane.egress.session import Services
from dataplane.egress.settings import FLAGS, Settings, read_settings
from dataplane.egress.streams import BUFFER_BYTES
from dataplane.proxy.connections import BACKLOG, drain
from dataplane.proxy.server import Server, supervised
from informers import Change

_CALLERS: tuple[type[Resource], ...] = (Pod, OwnedSandbox, BoundClaim)
_DECIDING: tuple[type[Resource], ...] = (Pod, BoundClaim, SandboxPolicy, *GUARD_KINDS)
_SECRETS_SECONDS = 60


class Gateway(Server[Settings]):
    """The gateway's process. It accepts no connection until its caches have synced."""

    def __init__(self, settings: Settings, resolver: OriginResolver | None = None) -> None:
        self._metrics = EgressMetrics()
        super().__init__(settings, self._metrics)
        self._home = settings.home_namespace or own_namespace() or settings.namespace
        self._manager = manager = Manager(
            settings.kubeconfig or None,
            namespace=settings.namespace or None,
            selectors={
                Pod: Selector.parse(names.POLICY),
                AddressedService: SERVICE_SELECTOR,
                **dict.fromkeys((PublishedConfigMap, *GUARD_KINDS), Selector.of(OURS)),
            },
            drain_seconds=2,
            missing_crd_remedy=MISSING_CRD_REMEDY,
        )
        self._secrets = CredentialSecrets(manager.client, manager.cache, self._note_secrets)
        credentials = CredentialStore(manager.cache, self._secrets)
        authority = Key(self._home, GATEWAY_AUTHORITY)
        self._keyring = Keyring(manager.client, authority, settings.ca_lifetime)
        self._publisher = Publisher(manager.client, self._home, self._keyring, credentials)
        manager.add(self._publisher.controller(also_cached=_CALLERS))
        self._activities = ActivityReporter(manager.client, settings.namespace or None)
        self._cluster = ClusterAddresses(manager.cache)
        services = Services(
            settings,
            Authenticator(manager.cache),
            Authorizer(credentials, settings.max_requests_per_second),
            DecisionLog(self._metrics, credentials.was_guarded),
            self._keyring,
            resolver
            or OriginResolver(settings.private_cidrs, settings.blocked_cidrs, self._cluster.holds),
            self._activities,
        )
        self._listener = Listener(services)
        for kind in _DECIDING:
            manager.cache.track(kind).subscribe(self._note_edit)
        self._metrics.connections.set_function(lambda: len(self._listener.sessions))
        self._metrics.authority_expiry.set_function(lambda: self._keyring.expires_at)

    def permissions(self) -> list[Permission]:
        """Where it watches. `egress_rules` of the install adds what it needs elsewhere."""
        return [*self._manager.permissions(), *ACTIVITY_PERMISSIONS, SERVICE_PERMISSION]

    async def serve(self) -> None:
        async with self._manager.client:
            if not await self.unless_stopped(retry_startup(self._prepare)):
                return
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(self._manager.run(handle_signals=False))
                loops = (self._publisher.keep_fresh, self._listener.sweep, self._activities.run)
                background = [tasks.create_task(supervised(loop)) for loop in loops]
                background.append(tasks.create_task(self._secrets.run()))
                if await self.unless_stopped(self._until_synced()):
                    await self._serve_sandboxes()
                self._manager.stop()
                for task in background:
                    task.cancel()

    async def _prepare(self) -> None:
        if not self._home:
            raise SetupError(
                "outside a cluster it has no namespace of its own", "Pass --home-namespace."
            )
        await check_connection(self._manager.client)
        await self._publisher.refresh()
        await self._cluster.follow(self._manager.client, self._settings.namespace or None)

    async def _until_synced(self) -> None:
        """In a rolling update, the old replicas serve until this one has its Secrets too."""
        await self._manager.working.wait()
        await self._secrets.wait_until_readable(_SECRETS_SECONDS)
        self._publisher.may_report.set()

    async def _serve_sandboxes(self) -> None:
        sock = listen("sandboxes", self._settings.bind_address)
        server = await asyncio.start_server(
            self._listener.serve, sock=sock, backlog=BACKLOG, limit=BUFFER_BYTES
        )
        try:
            await self.accept_until_stopped()
            server.close()
            await drain(self._listener.sessions, self._settings.drain_timeout)
        finally:
            server.close()
            await self._listener.cut_all()

    def _note_edit(self, change: Change[Any]) -> None:
        if change.old:
            self._listener.note_edit(change.old.namespace)

    def _note_secrets(self, namespace: str) -> None:
        self._listener.note_edit(namespace)
        self._manager.enqueue(SandboxPolicy, egress_policies(namespace, self._manager.cache))


def main(arguments: Sequence[str] | None = None) -> int:
    return run_program(FLAGS, lambda line: Gateway(read_settings(line.given)), arguments)
