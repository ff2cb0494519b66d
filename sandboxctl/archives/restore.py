"""Create again the objects that an archive holds, so that no pod starts before its files."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

import msgspec

from api import (
    AlreadyExists,
    Lifecycle,
    MalformedObject,
    NotFound,
    PersistentVolumeClaim,
    Resource,
    Sandbox,
    SandboxClaim,
    SandboxPolicy,
    SandboxSpec,
    SandboxTemplate,
    SetupError,
    ShortSandbox,
    ShortSandboxSpec,
)
from api.clock import utc_now
from api.model import Json
from api.resource import R
from api.sandboxes.hibernation import Archive, Record
from controller import controller_reference
from sandboxctl.connection import Session
from sandboxctl.output import printable
from sandboxctl.resolve import reference
from sandboxctl.wait import wait_for

Restored: TypeAlias = Sandbox | ShortSandbox | SandboxClaim
Expiring = TypeVar("Expiring", Lifecycle, SandboxSpec, ShortSandboxSpec)

_KINDS: dict[tuple[str, str], type[Resource]] = {
    (kind.info.api_version, kind.info.kind): kind
    for kind in (SandboxPolicy, SandboxTemplate, SandboxClaim, ShortSandbox, Sandbox)
}
# No pool can have this name, so the claim takes no other sandbox while we make its own.
_NO_POOL = "(restoring)"
_EXPANSION_SECONDS = 60
# By these, Argo CD, Flux, Helm and kubectl would take a copy for theirs, and prune it.
_TRACKING_PREFIXES = (
    *("app.kubernetes.io/instance", "app.kubernetes.io/managed-by", "argocd.argoproj.io/"),
    *("kustomize.toolkit.fluxcd.io/", "helm.toolkit.fluxcd.io/", "meta.helm.sh/"),
    *("applyset.kubernetes.io/", "config.k8s.io/owning-inventory"),
)


def read_objects(manifests: list[Json]) -> list[Resource]:
    try:
        return [
            _KINDS[m["apiVersion"], m["kind"]].decode(msgspec.json.encode(m)) for m in manifests
        ]
    except (KeyError, TypeError, MalformedObject) as error:
        cause = f"the archive holds an object that this release cannot read: {error}"
        raise SetupError(cause, "Use the release that made it, or a later one.") from None


@dataclass
class Restore:
    """Creates the objects with a record that names the archive. The controller does the rest."""

    session: Session
    archive: Archive
    capacities: dict[str, str]
    say: Callable[[str], None]

    async def create(self, objects: list[Resource], name: str | None) -> Restored:
        """It comes back running, even if it was suspended or has expired since."""
        served = [obj for obj in objects if isinstance(obj, Sandbox | ShortSandbox | SandboxClaim)]
        name = name or served[0].name
        await self._require_free(name)
        for obj in objects:
            if isinstance(obj, SandboxPolicy | SandboxTemplate):
                await self._provide(obj)
        match served:
            case [SandboxClaim() as claim, Sandbox() as sandbox]:
                return await self._claim(self._placed(claim, name), self._sandbox(sandbox, name))
            case [ShortSandbox() as short]:
                return await self._short_form(self._placed(short, name))
            case [Sandbox() as sandbox]:
                return await self.session.client.create(self._sandbox(sandbox, name))
        raise SetupError("the archive does not hold one sandbox", "Restore another.")

    @property
    def _record(self) -> Json:
        record = Record(version=1, archive=self.archive, capacities=self.capacities)
        return record.replace(phase="Restoring").patch()

    async def _require_free(self, name: str) -> None:
        for kind in (SandboxClaim, ShortSandbox, Sandbox):
            if holder := await self.session.client.find(kind, self.session.key(name)):
                raise SetupError(f"{reference(holder)} exists", "Give another name with --name.")
        if volumes := await self._volumes(name):
            cause = f"PVC {volumes[0].name} exists, and may hold other files"
            raise SetupError(cause, "Delete it, or give another name with --name.")

    async def _volumes(self, name: str) -> list[PersistentVolumeClaim]:
        client = self.session.client
        keys = (self.session.key(f"{volume}-{name}") for volume in self.capacities)
        return [found for key in keys if (found := await client.find(PersistentVolumeClaim, key))]

    async def _provide(self, needed: SandboxPolicy | SandboxTemplate) -> None:
        client, placed = self.session.client, self._placed(needed, needed.name)
        if existing := await client.find(type(needed), placed.key):
            if existing.spec != needed.spec:
                self.say(f"{reference(needed)} has changed since, and applies as it is now")
            return
        with contextlib.suppress(AlreadyExists):
            self.say(f"{reference(await client.create(placed))} created")

    def _placed(self, obj: R, name: str) -> R:
        metadata = obj.metadata.replace(
            name=name,
            namespace=self.session.namespace,
            labels=_untracked(obj.labels),
            annotations=_untracked(obj.annotations),
        )
        return obj.replace(metadata=metadata)

    def _sandbox(self, stored: Sandbox, name: str) -> Sandbox:
        annotations = {**stored.annotations, **self._record["metadata"]["annotations"]}
        spec = _unexpired(stored.spec).replace(operating_mode="Running")
        marked = stored.replace(
            metadata=stored.metadata.replace(annotations=annotations), spec=spec
        )
        return self._placed(marked, name)

    async def _claim(self, stored: SandboxClaim, sandbox: Sandbox) -> SandboxClaim:
        """A claim binds to a Sandbox that it finds itself the owner of."""
        client, pool = self.session.client, stored.spec.warm_pool_ref
        spec = stored.spec.replace(
            warm_pool_ref=pool.replace(name=_NO_POOL), lifecycle=_unexpired(stored.spec.lifecycle)
        )
        claim = await client.create(stored.replace(spec=spec))
        async with self._undone_on_failure(claim):
            owned = sandbox.metadata.replace(owner_references=(controller_reference(claim),))
            await client.create(sandbox.replace(metadata=owned))
            await wait_for(client, claim, lambda c: c.sandbox_key, _EXPANSION_SECONDS, "bound")
            return await client.patch(SandboxClaim, claim.key, {"spec": {"warmPoolRef": pool}})

    async def _short_form(self, stored: ShortSandbox) -> ShortSandbox:
        """The record goes on its Sandbox, which those who may only write short forms cannot do."""
        client, spec = self.session.client, _unexpired(stored.spec)
        short = await client.create(stored.replace(spec=spec.replace(operating_mode="Suspended")))
        async with self._undone_on_failure(short):
            await wait_for(client, short, lambda s: s.status.namespace, _EXPANSION_SECONDS, "made")
            blank = await self._volumes(short.name)  # made just now, and never mounted
            await client.patch(Sandbox, short.sandbox_key, self._record)
            for volume in blank:
                await client.delete(volume)
            return await client.patch(
                ShortSandbox, short.key, {"spec": {"operatingMode": "Running"}}
            )

    @contextlib.asynccontextmanager
    async def _undone_on_failure(self, made: SandboxClaim | ShortSandbox) -> AsyncIterator[None]:
        client = self.session.client
        try:
            yield
        except (Exception, asyncio.CancelledError) as error:
            ready = None
            with contextlib.suppress(NotFound):
                try:  # its status, which says why, goes with it
                    ready = (await client.get(type(made), made.key)).status.condition("Ready")
                finally:
                    await client.delete(made)
            if not isinstance(error, SetupError):
                raise
            why = f"{ready.reason}: {printable(ready.message)}" if ready else "it has no status"
            raise SetupError(f"{error.cause} ({why})", "Correct that, and restore again.") from None


def _untracked(entries: Mapping[str, str]) -> dict[str, str]:
    return {key: value for key, value in entries.items() if not key.startswith(_TRACKING_PREFIXES)}


def _unexpired(spec: Expiring) -> Expiring:
    passed = spec.shutdown_time and spec.shutdown_time <= utc_now()
    return spec.replace(shutdown_time=None) if passed else spec
