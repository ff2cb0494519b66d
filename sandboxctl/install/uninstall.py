"""Remove the install so that nothing is left waiting for it."""

import asyncio
import contextlib
import time
import types
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, replace

from api import (
    AlreadyExists,
    Client,
    ConfigMap,
    Conflict,
    Forbidden,
    Key,
    Namespace,
    NamespaceTerminating,
    NetworkPolicy,
    NotFound,
    NotServed,
    Pod,
    Resource,
    Sandbox,
    SandboxClaim,
    SandboxFork,
    SandboxPolicy,
    SandboxRollback,
    SandboxSnapshot,
    SandboxTemplate,
    SandboxWarmPool,
    Secret,
    Selector,
    SetupError,
    ShortSandbox,
)
from api.client.apply import delete_manifest, find_manifest
from api.model import Json
from api.resource import R
from api.sandboxes import names
from api.sandboxes.egress import GATEWAY_AUTHORITY
from api.selectors import EVERYTHING
from controller.enforcement.canaries import LABELS
from controller.networkpolicy.sources import rules_of
from controller.operator.component import GRACE_SECONDS
from dataplane.egress import publisher
from sandboxctl.install.components import PART_OF
from sandboxctl.install.credential_guard import credential_guard
from sandboxctl.install.manifests import Install, crds
from sandboxctl.install.snapshot_guard import snapshot_guard
from sandboxctl.install.user_roles import user_roles

_TIMEOUT_SECONDS = 180
_POLL_SECONDS = 0.25
_MOST_ROUNDS = 5
_OWNERS_FIRST = (
    SandboxRollback,
    SandboxFork,
    SandboxSnapshot,
    ShortSandbox,
    SandboxClaim,
    SandboxWarmPool,
    Sandbox,
    SandboxTemplate,
    SandboxPolicy,
)
_OURS = Selector.of(PART_OF)
_DEDICATED = Selector.parse(names.SHORT_FORM_UID)


@dataclass
class Uninstaller:
    """The steps of `sandboxctl uninstall`. Each can be repeated after an interruption.

    Only `delete_sandboxes` deletes a sandbox, a volume or a NetworkPolicy.
    """

    client: Client
    install: Install
    say: Callable[[str], None]

    @property
    def _scope(self) -> str | None:
        return self.install.namespace if self.install.namespaced else None

    async def remove_programs(self) -> None:
        """Pods go before their RBAC, so that they can drain, release the Lease and stay quiet."""
        install = self.install
        every_part = replace(install, api=True, api_ingress_class="any", api_gateway=("", ""))
        router = every_part.router_program("tokenreview")  # the mode with the most objects
        dns, gateway = install.dns_program(), install.gateway_program()
        workloads = [
            *install.workload(),
            *await self._existing(router.workload, _OURS),
            *await self._existing(dns.workload + gateway.workload),
        ]
        await self._delete_manifests(workloads)
        apps = Selector.parse(
            f"app in ({','.join({m['metadata']['labels']['app'] for m in workloads})})"
        )
        for pod in await self.client.list(Pod, install.namespace, apps):
            with contextlib.suppress(NotFound):  # or an open stream could hold a proxy for a day
                await self.client.delete(pod, grace_seconds=GRACE_SECONDS)
        await _until_none("our pods", lambda: self.client.list(Pod, install.namespace, apps))
        own = replace(install, dedicated_namespaces=not install.namespaced).rbac()
        others = await self._existing(router.rbac, _OURS)
        others += await self._existing(dns.rbac + gateway.rbac)
        with contextlib.suppress(*([Forbidden] if install.namespaced else [])):
            await self._delete_what_the_network_check_made()
        await self._delete_manifests([*own, *others][::-1])

    async def release_policies(self) -> None:
        """Take our finalizer off every NetworkPolicy. The policies stay in force."""
        released = rounds = 0
        while held := await self._held_by(NetworkPolicy, names.POLICY_FINALIZER):
            if (rounds := rounds + 1) > _MOST_ROUNDS:
                raise SetupError(
                    "a controller is still running, and keeps putting its finalizer back",
                    "Stop it, or name its namespace with -n, and run this again.",
                )
            for policy in held:
                with contextlib.suppress(Conflict, NotFound):
                    await self._release(policy, held)
                    released += rounds == 1
            await asyncio.sleep(_POLL_SECONDS)
        self.say(f"removed the finalizer from {released} network policies")

    async def release_sandboxes(self) -> None:
        """With no controller, deleting one leaves its dedicated namespace or its archive behind."""
        for short in await self._held_by(ShortSandbox, names.NAMESPACE_FINALIZER):
            await self._remove_finalizer(short, names.NAMESPACE_FINALIZER)
            self.say(f"namespace {short.sandbox_key.namespace} no longer goes with {short.key}")
        for rollback in await self._held_by(SandboxRollback, names.ROLLBACK_FINALIZER):
            await self._remove_finalizer(rollback, names.ROLLBACK_FINALIZER)
        for kind in (Sandbox, ShortSandbox, SandboxPolicy):
            for obj in await self._held_by(_metadata_only(kind), names.ARCHIVE_FINALIZER):
                await self._remove_finalizer(obj, names.ARCHIVE_FINALIZER)
                if kind is Sandbox:
                    self.say(f"the archive of {obj.key} no longer goes with it")

    async def delete_sandboxes(self) -> None:
        """In the foreground, so that pods and volumes have gone before their policies and CRDs."""
        kinds = [_metadata_only(kind) for kind in _OWNERS_FIRST]
        counts = {kind: len(await self._list(kind)) for kind in kinds}
        for kind in kinds:
            await self._delete_all(kind)
            if kind.info.group != names.OUR_GROUP:
                self.say(f"deleted {counts[kind]} {kind.info.plural}")
            elif counts[kind]:
                self.say(f"deleted {counts[kind]} {kind.info.qualified_name}")
        for policy in await self._list(NetworkPolicy):
            if (rules := rules_of(policy)) and not rules.is_original(policy):
                await self.client.delete(policy)
        with contextlib.suppress(*([Forbidden] if self.install.namespaced else [])):
            await self._delete_what_the_gateway_made()
        if not self.install.namespaced:
            for namespace in await self.client.list(Namespace, None, _DEDICATED):
                await self.client.delete(namespace)
                self.say(f"deleted namespace/{namespace.name}")
            await self._delete_manifests(
                [*crds(), *credential_guard(), *snapshot_guard(), *user_roles()]
            )

    async def _delete_what_the_network_check_made(self) -> None:
        for kind in (Pod, ConfigMap):
            for each in await self.client.list(kind, self.install.namespace, Selector.of(LABELS)):
                with contextlib.suppress(NotFound):
                    await self.client.delete(each, grace_seconds=0)

    async def _delete_what_the_gateway_made(self) -> None:
        ours = Selector.of(publisher.OURS)
        for each in await self.client.list(publisher.PublishedConfigMap, self._scope, ours):
            if names.PUBLISHED in each.annotations:
                await self.client.delete(each)
        if made := await self.client.find(Secret, Key(self.install.namespace, GATEWAY_AUTHORITY)):
            await self.client.delete(made)

    async def _release(self, policy: NetworkPolicy, held: list[NetworkPolicy]) -> None:
        if policy.deleting and (rules := rules_of(policy)):
            siblings = [other for other in held if rules_of(other) == rules]
            # If only finalizers keep them, sandboxes may still need one: that with the last rules.
            latest = next(filter(rules.is_original, siblings), policy)
            if latest is policy and all(other.deleting for other in siblings):
                copy = rules.successor(policy, policy.spec)
                metadata = copy.metadata.replace(finalizers=())
                with contextlib.suppress(AlreadyExists, NamespaceTerminating):
                    await self.client.create(copy.replace(metadata=metadata))
        await self._remove_finalizer(policy, names.POLICY_FINALIZER)

    async def _held_by(self, kind: type[R], finalizer: str) -> list[R]:
        return [obj for obj in await self._list(kind) if finalizer in obj.metadata.finalizers]

    async def _remove_finalizer(self, obj: Resource, finalizer: str) -> None:
        rest = [name for name in obj.metadata.finalizers if name != finalizer]
        patch, version = {"metadata": {"finalizers": rest}}, obj.metadata.resource_version
        await self.client.patch(type(obj), obj.key, patch, if_version=version)

    async def _delete_all(self, kind: type[Resource]) -> None:
        for obj in await self._list(kind):
            with contextlib.suppress(NotFound):
                await self.client.delete(obj, propagation="Foreground")
        await _until_none(kind.info.plural, lambda: self._list(kind))

    async def _list(self, kind: type[R]) -> list[R]:
        try:
            return await self.client.list(kind, self._scope)
        except NotServed:  # its CRD has gone already
            return []
        except Forbidden:
            if self.install.namespaced and kind.info.group == names.OUR_GROUP:
                return []  # a role that was written for the four kinds
            raise

    async def _existing(self, manifests: list[Json], labelled: Selector = EVERYTHING) -> list[Json]:
        ours = []
        for manifest in manifests:
            try:
                stored = await find_manifest(self.client, manifest)
            except Forbidden:
                if self.install.namespaced and "namespace" not in manifest["metadata"]:
                    continue  # beyond the reach of a namespace's administrator
                raise
            if stored and labelled.matches(stored["metadata"].get("labels", {})):
                ours.append(manifest)
        return ours

    async def _delete_manifests(self, manifests: list[Json]) -> None:
        for manifest in manifests:
            if await delete_manifest(self.client, manifest):
                self.say(f"deleted {manifest['kind'].lower()}/{manifest['metadata']['name']}")


def _metadata_only(kind: type[Resource]) -> type[Resource]:
    """So that an object with a malformed spec can be deleted like any other."""
    return types.new_class(kind.__name__, (Resource,), vars(kind.info))


async def _until_none(what: str, read: Callable[[], Awaitable[Sequence[Resource]]]) -> None:
    deadline = time.monotonic() + _TIMEOUT_SECONDS
    while remaining := await read():
        if time.monotonic() > deadline:
            raise SetupError(
                f"{what} are still there after {_TIMEOUT_SECONDS} s, such as {remaining[0].key}",
                "See what holds it with `kubectl describe`, then run this again.",
            )
        await asyncio.sleep(_POLL_SECONDS)
