"""What must hold at every moment of every run."""

import json

from api import (
    NetworkPolicy,
    PersistentVolumeClaim,
    Pod,
    Sandbox,
    SandboxClaim,
    SandboxWarmPool,
    unpack,
)
from api.sandboxes import names

# The workloads put these on what must be confined or kept, so that no check trusts the controller.
CONFINED = {"test.example.com/confined": "yes"}
KEPT = {"test.example.com/kept": "yes"}


def no_sandbox_serves_two_claims(history):
    tenants = {}
    for step, world in history.replay(SandboxClaim):
        sandbox = step.new and world.get(Sandbox, step.new.sandbox_key)
        if sandbox and tenants.setdefault(sandbox.uid, step.new).uid != step.new.uid:
            first = tenants[sandbox.uid].name
            yield f"Sandbox {sandbox.name} is named by two claims, {first} and this one: {step}"


def no_claim_moves_off_a_live_sandbox(history):
    bound_to = {}
    for step, world in history.replay(SandboxClaim):
        before, after = (claim and claim.sandbox_key for claim in (step.old, step.new))
        if step.new is None or before == after:
            continue
        left = world.get(Sandbox, before)
        if left and not left.deleting and left.uid == bound_to.get(step.obj.uid):
            yield f"a claim moved off live Sandbox {left.name}: {step}"
        joined = world.get(Sandbox, after)
        bound_to[step.obj.uid] = joined and joined.uid


def no_named_sandbox_is_deleted(history):
    for step, world in history.replay(Sandbox):
        if not step.starts_deletion or history.deleted_by_test(step):
            continue
        for claim in world.list(SandboxClaim):
            ended = claim.deleting or claim.status.reason("Ready") == "ClaimExpired"
            if claim.sandbox_key == step.obj.key and not ended:
                yield f"the Sandbox that claim {claim.name} names was deleted: {step}"


def no_volume_in_use_is_deleted(history):
    for step, world in history.replay(PersistentVolumeClaim):
        if not step.starts_deletion or history.deleted_by_test(step):
            continue
        owner = world.get(Sandbox, step.old.controller_key(Sandbox))
        in_use = owner and step.old.controlled_by(owner) and not owner.deleting
        if in_use or KEPT.items() <= step.old.labels.items():
            yield f"a volume that should be kept was deleted: {step}"


def no_pool_creates_past_its_target(history):
    """A lower target counts from when the pool's status shows that the controller has seen it."""
    if history.contested:
        return
    outlived = {
        json.loads(call.body)["metadata"]["name"]
        for call in history.late_writes
        if call.method == "POST" and call.is_for(Sandbox)
    }
    targets, excused = {}, set()
    for step, world in history.replay(SandboxWarmPool, Sandbox):
        if isinstance(step.obj, SandboxWarmPool):
            pool = step.obj
            seen = pool.status.observed_generation == pool.metadata.generation
            targets[pool.uid] = max(_most_members(pool), 0 if seen else targets.get(pool.uid, 0))
        elif step.old is None and step.obj.controller_key(SandboxWarmPool):
            owner = step.obj.controller_ref.uid
            members = [s for s in world.list(Sandbox) if _controller_uid(s) == owner]
            if step.obj.name in outlived:
                excused.add(step.obj.uid)
            if len({s.uid for s in members} - excused) > targets[owner]:
                yield f"a pool grew to {len(members)}, past {targets[owner]}: {step}"


def no_pod_runs_without_its_policy(history):
    for step, world in history.replay(Pod, NetworkPolicy):
        selectors = [_selected_labels(policy) for policy in world.list(NetworkPolicy)]
        pods = world.list(Pod) if isinstance(step.obj, NetworkPolicy) else filter(None, [step.new])
        for pod in pods:
            labels = pod.labels.items()
            may_run = CONFINED.items() <= labels and not pod.spec.scheduling_gates
            if may_run and not any(s <= labels for s in selectors):
                yield f"no NetworkPolicy selects pod {pod.name}: {step}"


def no_claim_is_ready_before_its_choice_is_bound(history):
    for step, world in history.replay(SandboxClaim):
        chosen = step.new and step.new.ready and step.new.labels.get(names.POLICY)
        pod = chosen and world.get(Pod, step.new.sandbox_key)
        if pod and pod.labels.get(names.POLICY) != chosen:
            yield f"a claim is Ready with its pod under another policy than {chosen}: {step}"


def ready_claims_end_up_annotated(history):
    claims = {step.obj.key: step.new for step, _ in history.replay(SandboxClaim)}
    for claim in filter(None, claims.values()):
        if claim.ready and names.FIRST_READY_AT not in claim.annotations:
            yield f"claim {claim.name} never got its first-ready time"


def _most_members(pool):
    surge = pool.spec.replicas == 1 and pool.spec.update_strategy.type == "Recreate"
    return pool.spec.replicas + surge


def _controller_uid(obj):
    return obj.controller_ref and obj.controller_ref.uid


def _selected_labels(policy):
    return unpack(policy.spec)["podSelector"]["matchLabels"].items()


INVARIANTS = (
    no_sandbox_serves_two_claims,
    no_claim_moves_off_a_live_sandbox,
    no_named_sandbox_is_deleted,
    no_volume_in_use_is_deleted,
    no_pool_creates_past_its_target,
    no_pod_runs_without_its_policy,
    no_claim_is_ready_before_its_choice_is_bound,
    ready_claims_end_up_annotated,
)
