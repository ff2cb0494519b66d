"""Reconcile a SandboxFork: create the forks, fill them, and let them go.

Until then each is owned by the SandboxFork, and so goes with it. Anyone who may create claims can
imitate the marks of a fork. So files go only to objects whose UIDs the status has.
"""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from api import (
    Key,
    ObjectMeta,
    PersistentVolumeClaim,
    Pod,
    Resource,
    Sandbox,
    SandboxClaim,
    ShortSandbox,
)
from api.mergepatch import changes, pruned
from api.sandboxes import names
from api.sandboxes.claim import FATAL_REASONS
from api.sandboxes.copy import CopyEnd, SandboxCopy
from api.sandboxes.policy import POLICY_FAULTS
from api.sandboxes.snapshot import (
    FORKING,
    MadeFork,
    SandboxFork,
    SandboxSnapshot,
    SandboxSnapshotSpec,
)
from controller import Cache, Context, Controller, Permission, Watch, child_of, controller_reference
from controller.podsecurity.sandbox_policy import sandbox_of
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings
from controller.snapshot import csi
from controller.snapshot.filling import (
    COPYING,
    Filling,
    awaits_files,
    by_needed_snapshot,
    delete_copy,
    helper_key,
    stop_awaiting,
    usable_snapshot,
)
from controller.snapshot.progress import Failed, Pending, create_or_fail, report, require_guard
from controller.snapshot.source import (
    Source,
    confinement_of,
    decode_source,
    require_own_workspace,
    require_usable,
    source_of,
)
from workqueue import Priority

Fork: TypeAlias = SandboxClaim | ShortSandbox

_NEVER_STARTS = FATAL_REASONS | {*POLICY_FAULTS, "RuntimeClassNotFound"}


@dataclass
class _Created:
    """A SandboxFork's state: what this process has created for it, by name."""

    forks: dict[str, MadeFork] = field(default_factory=dict)


class ForkReconciler:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def controller(self) -> Controller[SandboxFork]:
        kinds: list[type[Resource]] = [ShortSandbox, *[SandboxClaim] * self._settings.extensions]
        watches: list[Watch[Any]] = [
            *(Watch(kind, _its_fork, when=awaits_files) for kind in kinds),
            Watch(Sandbox, _its_fork, when=awaits_files),
            Watch(SandboxSnapshot, _forks_of),
            *([Watch(Pod, _fork_served_by)] if self._settings.csi_snapshots else []),
            Watch(PersistentVolumeClaim),
        ]
        return Controller(
            SandboxFork,
            self.reconcile,
            owns=[SandboxCopy, SandboxSnapshot],
            watches=watches,
            permissions=[
                *(Permission(kind, "create", "patch", "delete") for kind in kinds),
                Permission(SandboxFork, "delete"),
            ],
            priority=lambda fork, cache: Priority.HIGH,
            longest_backoff=LONGEST_BACKOFF_SECONDS,
        )

    async def reconcile(self, fork: SandboxFork, ctx: Context) -> None:
        if not fork.status.finished:
            try:
                await _Forking(fork, self._settings, ctx).run()
            except (Failed, Pending) as outcome:
                await report(fork, outcome, ctx)
        if (fork := ctx.latest(fork)).status.finished:
            await _tidy(fork, ctx)
            if (end := fork.spec.shutdown_time) and ctx.now >= end:
                await ctx.delete(fork)
            elif end:
                ctx.wake_at(end)


@dataclass
class _Forking:
    """The writes of one reconcile. It returns only once the SandboxFork has succeeded."""

    fork: SandboxFork
    settings: Settings
    ctx: Context

    async def run(self) -> None:
        ctx = self.ctx
        if not self.fork.status.phase:
            await require_guard(self.fork.namespace, ctx)
        if not self.fork.status.filled:
            source, snapshot = await self._find_source()
            if not self.fork.status.forks:
                await self._create_forks(source, cloning=self._may_clone(snapshot))
            paused_ms = await self._fill(source, snapshot)
            # From here on there is no way back, whatever becomes of the source or of one fork.
            self.fork = await report(
                self.fork, Pending(COPYING), ctx, filled=True, paused_ms=paused_ms
            )
        if not _is_for_archive(self.fork):
            for made in self.fork.status.forks:
                await self._let_go(made)
        await report(self.fork, None, ctx)

    async def _find_source(self) -> tuple[Source, SandboxSnapshot | None]:
        fork, ctx = self.fork, self.ctx
        if fork.spec.snapshot:
            key = Key(fork.namespace, fork.spec.snapshot)
            found = ctx.cache.get(SandboxSnapshot, key) or await ctx.fetch(SandboxSnapshot, key)
            return self._source_of(snapshot := usable_snapshot(key, found)), snapshot
        if own := _own_snapshot(fork, ctx.cache):
            return self._source_of(snapshot := usable_snapshot(own.key, own)), snapshot
        key = Key(fork.namespace, fork.spec.sandbox or "")
        found_sandbox = ctx.cache.get(Sandbox, key) or await ctx.fetch(Sandbox, key)
        sandbox = require_usable(found_sandbox, key, fork, ctx.now)
        if names.AWAITING_FILES in sandbox.annotations:
            raise Pending(f'Sandbox "{key.name}" is being given other files')
        source = source_of(sandbox, ctx.cache)
        source.new_fork(ObjectMeta(), ctx.now)  # before a snapshot is taken for nothing
        if not (fork.spec.direct or fork.status.forks) and csi.class_for(
            source, self.settings, ctx.cache
        ):
            name = helper_key(fork).name
            spec = SandboxSnapshotSpec(sandbox=sandbox.name)
            await create_or_fail(SandboxSnapshot(metadata=child_of(fork, name), spec=spec), ctx)
            raise Pending(f'waiting for SandboxSnapshot "{name}"')
        return source, None

    def _source_of(self, snapshot: SandboxSnapshot) -> Source:
        """As its sandbox is now, whose policy may have been tightened since."""
        recorded = decode_source(snapshot.status.source)
        sandbox = self.ctx.cache.get(Sandbox, Key(snapshot.namespace, recorded.name))
        now = sandbox and sandbox.uid == recorded.uid and source_of(sandbox, self.ctx.cache)
        return now if now and (now.claim or now.short_form) else recorded

    def _may_clone(self, snapshot: SandboxSnapshot | None) -> bool:
        return bool(snapshot and snapshot.status.method == "CSI" and not self.fork.spec.direct)

    async def _create_forks(self, source: Source, cloning: bool) -> None:
        fork, ctx = self.fork, self.ctx
        created, owner = ctx.state(fork, _Created).forks, controller_reference(fork)
        marks = {names.AWAITING_FILES: _mark(fork)} | (
            {names.COLD_START: "true"} if cloning else {}
        )
        metadata = ObjectMeta(
            namespace=fork.namespace,
            # From their first moment, a key's forks count against it and can be listed.
            labels={k: v for k, v in fork.labels.items() if k == names.API_KEY},
            annotations=marks | {k: v for k, v in fork.annotations.items() if k == names.E2B},
            owner_references=(owner.replace(controller=False, block_owner_deletion=False),),
        )
        wanted = [
            source.new_fork(metadata.replace(name=name), ctx.now, fork.spec.shutdown_time)
            for name in fork.fork_names
        ]
        wanted = [each for each in wanted if each.name not in created]
        for each in wanted:
            await self._require_free(each.key)
        for each in wanted:
            made = await create_or_fail(each, ctx)
            created[made.name] = MadeFork(
                kind="SandboxClaim" if source.claim else "Sandbox", name=made.name, uid=made.uid
            )
        self.fork = await report(fork, Pending(COPYING), ctx, forks=tuple(created.values()))

    async def _require_free(self, key: Key) -> None:
        for kind in (SandboxClaim, ShortSandbox, Sandbox):
            if holder := self.ctx.cache.tracked(kind) and self.ctx.cache.get(kind, key):
                if holder.annotations.get(names.AWAITING_FILES) != _mark(self.fork):
                    raise Failed("NameTaken", f'{holder.info.kind} "{key.name}" exists')
                await self.ctx.require_current(self.fork)
                await self.ctx.delete(holder)  # an earlier leader's, or else an imitation
                raise Pending(f'waiting for an unfinished "{key.name}" to go')

    async def _fill(self, source: Source, snapshot: SandboxSnapshot | None) -> int:
        """Returns for how many milliseconds the source was paused."""
        ctx = self.ctx
        targets = await sandboxes_of(self.fork, ctx)
        for target in targets:
            require_own_workspace(target)
            if (rules := confinement_of(target, ctx.cache)) != source.confinement:
                cause = (
                    f"its source is under {source.confinement}, and a fork would be under {rules}"
                )
                raise Failed("PolicyDiffers", cause)
        filling = Filling(self.fork, targets, self.settings, ctx, _is_for_archive(self.fork))
        if snapshot is None:
            return (await filling.from_sandbox(CopyEnd(name=source.name, uid=source.uid))).paused_ms
        await filling.from_snapshot(snapshot, may_clone=self._may_clone(snapshot))
        return snapshot.status.paused_ms if snapshot.controlled_by(self.fork) else 0

    async def _let_go(self, made: MadeFork) -> None:
        """In this order, no interruption leaves a sandbox that waits for files for good."""
        ctx = self.ctx
        if (each := _cached(made, self.fork, ctx.cache)) is None:
            return
        marks = changes(each.annotations, dict.fromkeys([names.AWAITING_FILES, names.COLD_START]))
        each = await ctx.patch(each, pruned({"metadata": {"annotations": marks}}))
        for sandbox in ctx.cache.owned_by(each, Sandbox):
            await stop_awaiting(sandbox, _mark(self.fork), ctx)
        if (each := _cached(made, self.fork, ctx.cache)) is None:  # its status follows at once
            return
        owners = [owner for owner in each.metadata.owner_references if owner.uid != self.fork.uid]
        if len(owners) < len(each.metadata.owner_references):
            await ctx.patch(each, {"metadata": {"ownerReferences": owners or None}})


async def sandboxes_of(fork: SandboxFork, ctx: Context) -> list[Sandbox]:
    """Raises Pending or Failed, unless each of its forks has one."""
    found = []
    for made in fork.status.forks:
        each = _cached(made, fork, ctx.cache)
        each = each or await ctx.fetch(_kind_of(made), Key(fork.namespace, made.name))
        if each is None or each.uid != made.uid or each.deleting:
            raise Failed("ForkDeleted", f'"{made.name}" was deleted before it had its files')
        ready = each.status.condition("Ready")
        if ready and ready.reason in _NEVER_STARTS:
            raise Failed(ready.reason, f'"{made.name}" cannot start: {ready.message}')
        sandbox = each.sandbox_key and ctx.cache.get(Sandbox, each.sandbox_key)
        if not (sandbox and sandbox.controlled_by(each)):
            raise Pending(f'"{made.name}" has no sandbox: {ready.message}' if ready else COPYING)
        found.append(sandbox)
    return found


async def _tidy(fork: SandboxFork, ctx: Context) -> None:
    await delete_copy(fork, ctx)
    if snapshot := _own_snapshot(fork, ctx.cache):
        await ctx.delete(snapshot)
    for name in fork.fork_names if fork.status.phase == "Failed" else ():
        for kind in (SandboxClaim, ShortSandbox):
            each = ctx.cache.tracked(kind) and ctx.cache.get(kind, Key(fork.namespace, name))
            if each and each.annotations.get(names.AWAITING_FILES) == _mark(fork):
                await ctx.delete_if_unchanged(each)


def _own_snapshot(fork: SandboxFork, cache: Cache) -> SandboxSnapshot | None:
    snapshot = cache.get(SandboxSnapshot, helper_key(fork))
    return snapshot if snapshot and snapshot.spec.sandbox == fork.spec.sandbox else None


def _is_for_archive(fork: SandboxFork) -> bool:
    return fork.controller_key(SandboxSnapshot) is not None


def _mark(fork: SandboxFork) -> str:
    return f"{FORKING}{fork.name}/{fork.uid}"


def _kind_of(made: MadeFork) -> type[SandboxClaim] | type[ShortSandbox]:
    return SandboxClaim if made.kind == "SandboxClaim" else ShortSandbox


def _cached(made: MadeFork, fork: SandboxFork, cache: Cache) -> Fork | None:
    found = cache.get(_kind_of(made), Key(fork.namespace, made.name))
    assert isinstance(found, SandboxClaim | ShortSandbox | None)
    return found if found and found.uid == made.uid else None


def fork_awaited_by(obj: Resource) -> Key | None:
    mark = obj.annotations.get(names.AWAITING_FILES, "")
    return Key(obj.namespace, mark.split("/")[1]) if mark.startswith(FORKING) else None


def _its_fork(obj: Resource, cache: Cache) -> Iterable[Key]:
    return filter(None, [fork_awaited_by(obj)])


def _fork_served_by(pod: Pod, cache: Cache) -> Iterable[Key]:
    return _its_fork(sandbox, cache) if (sandbox := sandbox_of(pod, cache)) else ()


def _forks_of(snapshot: SandboxSnapshot, cache: Cache) -> Iterable[Key]:
    return (fork.key for fork in cache.lookup(SandboxFork, by_needed_snapshot, snapshot.key))
