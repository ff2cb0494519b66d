"""Start, follow and clear away a Sandbox's helper pods."""

from collections.abc import Iterable
from datetime import timedelta

import msgspec

from api import (
    Forbidden,
    Invalid,
    Key,
    NamespaceTerminating,
    ObjectMeta,
    Pod,
    Sandbox,
)
from api.model import Json
from api.sandboxes import names
from api.sandboxes.hibernation import Job, Record
from api.sandboxes.policy import policy_named_by
from controller import Cache, Context, controller_reference
from controller.hibernation import desired, mounts
from controller.hibernation.desired import Outcome, failed, outcome_of, why_waiting
from controller.hibernation.objects import objects_of
from controller.podsecurity.sandbox_policy import active_policy

_START_PATIENCE = timedelta(minutes=10)


def helped_by(pod: Pod) -> Iterable[Key]:
    if names.ARCHIVER not in pod.labels or pod.controller_ref:
        return ()
    owners = pod.metadata.owner_references
    return [Key(pod.namespace, owner.name) for owner in owners if owner.is_a(Sandbox)]


def helpers_of(sandbox: Sandbox, cache: Cache) -> list[Pod]:
    return cache.lookup(Pod, helped_by, sandbox.key)


def helper_key(sandbox: Sandbox, record: Record, job: Job) -> Key:
    return Key(sandbox.namespace, f"{record.family}-{job.verb}-{job.number}")


async def clear_away(sandbox: Sandbox, record: Record, ctx: Context) -> None:
    wanted = record.job and helper_key(sandbox, record, record.job)
    for pod in helpers_of(sandbox, ctx.cache):
        if pod.key != wanted:
            await ctx.delete(pod)


async def follow(sandbox: Sandbox, record: Record, image: str, ctx: Context) -> Outcome | None:
    """See that the record's job has a pod, and return its outcome once it has one."""
    assert record.job
    key, verb = helper_key(sandbox, record, record.job), record.job.verb
    helpers = {pod.key: pod for pod in helpers_of(sandbox, ctx.cache)}
    if (pod := helpers.pop(key, None)) is None:
        if not all(other.ended for other in helpers.values()):
            return None
        if verb in ("check", "save") and (why := await mounts.why_in_use(sandbox, ctx)):
            return Outcome(reason=mounts.VOLUME_IN_USE, message=why, untouched=True)
        try:
            pod = await _create(sandbox, record, key, image, ctx)
        except NamespaceTerminating:
            raise
        except (Forbidden, Invalid) as error:
            return failed(f"the helper pod was refused: {error.message[:500]}", untouched=True)
    others = [gate for gate in pod.spec.scheduling_gates if gate.name != names.ARCHIVER]
    if len(others) < len(pod.spec.scheduling_gates) and not pod.deleting:
        await ctx.require_current(sandbox)  # a restore that ran twice would wipe newer files
        await ctx.patch(pod, {"spec": {"schedulingGates": others or None}})
    outcome = outcome_of(pod)
    saved = verb == "save" and outcome and not outcome.reason
    if saved and (why := await mounts.why_in_use(sandbox, ctx)):
        return Outcome(reason=mounts.VOLUME_IN_USE, message=why)
    if outcome or pod.status.phase == "Running":
        return outcome
    if ctx.now < pod.created + _START_PATIENCE:
        ctx.wake_at(pod.created + _START_PATIENCE)
        return None
    return failed(f"the helper pod did not start: {why_waiting(pod) or 'see its events'}")


async def _create(sandbox: Sandbox, record: Record, key: Key, image: str, ctx: Context) -> Pod:
    """Gated, so that a create that arrives after its job is over never runs."""
    assert record.job
    verb = record.job.verb
    stored = {}
    if verb in ("save", "amend"):
        stored = {"objects": await objects_of(sandbox, ctx), "capacities": record.capacities}
    owner = controller_reference(sandbox).replace(controller=False, block_owner_deletion=False)
    metadata = ObjectMeta(
        name=key.name,
        namespace=key.namespace,
        labels=desired.LABELS,
        annotations={desired.OBJECTS: msgspec.json.encode(stored).decode()},
        owner_references=(owner,),
    )

    def spec() -> Json:
        fresh = desired.archiver_spec(image, sandbox.namespace, _arguments(record, record.job))
        desired.admit_like(fresh, sandbox)
        if verb in ("save", "restore"):
            desired.place_like(fresh, sandbox)
            desired.mount_volumes(fresh, sandbox, read_only=verb == "save")
        return fresh | {"schedulingGates": [{"name": names.ARCHIVER}]}

    if verb in ("save", "restore"):
        desired.run_as_root(privileged := spec())
        try:
            return await ctx.create(Pod(metadata=metadata), {"spec": privileged})
        except NamespaceTerminating:
            raise
        except (Forbidden, Invalid):
            pass  # by Pod Security, or the like. The helper checks that it can do without
    desired.run_as_owner(modest := spec(), sandbox, _policys_user(sandbox, ctx.cache))
    return await ctx.create(Pod(metadata=metadata), {"spec": modest})


def _arguments(record: Record, job: Job | None) -> list[str]:
    assert job
    if job.verb == "check":
        return ["check", record.family]
    if job.verb == "save":
        return ["save", f"{record.family}/{job.number}", str(record.swept)]
    if job.verb == "remove":
        return ["remove", record.family, str(record.swept), str(record.last_written)]
    assert record.archive
    pinned = [record.archive.snapshot] if job.verb == "restore" else []
    return [job.verb, record.archive.id, *pinned]


def _policys_user(sandbox: Sandbox, cache: Cache) -> int | None:
    policy = active_policy(cache, Key(sandbox.namespace, policy_named_by(sandbox) or ""))
    return policy.spec.process.run_as_user if policy else None
