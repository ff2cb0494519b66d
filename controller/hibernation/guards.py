"""The live reads that come before a step that cannot be taken back.

A cache has this process's writes, but it may lack a user's or an earlier leader's.
"""

from datetime import datetime

from api import (
    Conflict,
    Key,
    Model,
    PersistentVolumeClaim,
    Resource,
    Sandbox,
    SandboxActivity,
    SandboxPolicy,
    unpack,
)
from api.core import WholePod
from api.sandboxes.policy import policy_named_by
from api.sandboxes.sandbox import volume_key
from api.sandboxes.workspace import workspace_outlives_pod
from controller import Context
from controller.hibernation.observed import Observed
from controller.hibernation.retention import fetch_keeps_archive
from controller.hibernation.watches import rules_for


class _Claim(Model):
    claim_name: str = ""


class _Volume(Model):
    persistent_volume_claim: _Claim = _Claim()


class _Spec(Model):
    volumes: tuple[_Volume, ...] = ()


class _MountingPod(Resource, kind="Pod", group="", version="v1"):
    """A pod's PVCs, which the cache does not hold."""

    spec: _Spec = _Spec()


async def require_current_if_at_odds(seen: Observed, ctx: Context) -> None:
    """If the record and the activity disagree, a transition was cut short or a cache is behind."""
    if seen.activity.awake == seen.record.hibernating:
        await ctx.require_current(seen.sandbox)
        await ctx.require_current(seen.activity)


async def require_current_rules(seen: Observed, ctx: Context) -> None:
    sandbox = seen.sandbox
    if ctx.cache.tracked(SandboxPolicy) and (name := policy_named_by(sandbox)):
        await ctx.fetch(SandboxPolicy, Key(sandbox.namespace, name))
    if rules_for(sandbox, ctx.cache) != seen.rules:
        raise Conflict(f"the idle rules of Sandbox {sandbox.key} have changed", 409)


async def would_lose_files(seen: Observed, ctx: Context, now: datetime) -> bool:
    """A mount that was added to the template after the pod started does not hold its files."""
    rules, activity = seen.rules, seen.activity
    if rules is None or rules.discard_files or not rules.suspend_after:
        return False
    if seen.held(now) or seen.record.hibernating:
        return False
    if not workspace_outlives_pod(seen.sandbox):
        return True
    asked = activity.status.probe_requested_at  # No suspension comes before a probe.
    for pod in seen.pods if asked and asked >= activity.spec.active_until else ():
        live = await ctx.fetch(WholePod, pod.key)
        if live and not workspace_outlives_pod(seen.sandbox, unpack(live.spec)):
            return True
    return False


async def why_volumes_in_use(sandbox: Sandbox, ctx: Context) -> str:
    """Names another pod, whose writes an archive would miss. One that has ended holds PVCs too."""
    ours = {volume_key(sandbox, each).name for each in sandbox.spec.volume_claim_templates}
    for pod in await ctx.fetch_all(_MountingPod, sandbox.namespace) if ours else ():
        if all(owner.uid != sandbox.uid for owner in pod.metadata.owner_references):
            for name in ours & {v.persistent_volume_claim.claim_name for v in pod.spec.volumes}:
                return f'pod "{pod.name}" mounts PVC "{name}"'
    return ""


async def refresh_volumes(sandbox: Sandbox, ctx: Context) -> None:
    """A cache that merely lacks the restored PVCs must not cause a second restore."""
    for template in sandbox.spec.volume_claim_templates:
        await ctx.fetch(PersistentVolumeClaim, volume_key(sandbox, template))


async def must_keep_archive(seen: Observed, ctx: Context) -> bool:
    """Whether a terminating Sandbox leaves its archive in storage."""
    if seen.record.archive is None:
        return False
    activity = await ctx.fetch(SandboxActivity, seen.sandbox.key)
    orphaned = activity is not None and activity.controller_ref is None
    keep = await fetch_keeps_archive(seen.sandbox, ctx)
    by_policy = seen.record.keep if keep is None else keep  # The record outlives the policy.
    return by_policy or seen.archive_requested or orphaned or seen.sandbox.retains_volumes
