"""When a sandbox is due for each rung, and what keeps it from one. No I/O."""

from datetime import datetime, timedelta

from api import IdleRules, Key, Sandbox, SandboxActivity, unpack
from api.clock import later
from api.sandboxes.hibernation import LASTING_FAILURES, Failure, Record
from api.sandboxes.idle import seconds_in
from api.sandboxes.policy import policy_named_by
from api.sandboxes.sandbox import is_unclaimed
from controller import Cache
from controller.podsecurity.sandbox_policy import active_policy

_SHARED_MODES = {"ReadWriteMany", "ReadOnlyMany"}
_LONGEST_PAUSE_SECONDS = {"awaited": 30, "other": 600}


def rules_for(sandbox: Sandbox, cache: Cache) -> IdleRules | None:
    name = policy_named_by(sandbox)
    policy = active_policy(cache, Key(sandbox.namespace, name)) if name else None
    return policy.spec.idle if policy and not is_unclaimed(sandbox) else None


def length_of(span: str | None) -> timedelta | None:
    seconds = seconds_in(span) if span else None
    return timedelta(seconds=seconds) if seconds else None


def due(
    span: str | None, rules: IdleRules, sandbox: Sandbox, record: Record, activity: SandboxActivity
) -> datetime | None:
    """The time that it took to start is not idleness, and a late rung delays those below it."""
    length, awake_for = length_of(span), length_of(rules.suspend_after)
    if not (length and awake_for):
        return None
    if record.hibernating:
        earliest = record.slept_at and later(record.slept_at, -awake_for)
    else:
        earliest = sandbox.status.since("Ready")
    return later(max(filter(None, [activity.spec.active_until, earliest])), length)


def why_unarchivable(sandbox: Sandbox) -> str:
    for template in sandbox.spec.volume_claim_templates:
        spec, name = unpack(template.spec), template.metadata.name
        if spec.get("volumeMode") == "Block":
            return f'volume "{name}" is a block device'
        if spec.get("volumeName") or spec.get("selector"):
            return f'volume "{name}" asks for an existing PersistentVolume'
        if _SHARED_MODES.intersection(spec.get("accessModes") or ()):
            return f'other pods may be using volume "{name}", by its access mode'
    return ""


def why_idleness_cannot_archive(sandbox: Sandbox) -> str:
    if sandbox.retains_volumes:
        return "its volumes are to be retained"
    return why_unarchivable(sandbox)


def next_attempt(failure: Failure, awaited: bool) -> datetime:
    soon = awaited and failure.reason not in LASTING_FAILURES
    longest = _LONGEST_PAUSE_SECONDS["awaited" if soon else "other"]
    return later(failure.at, timedelta(seconds=min(2 ** min(failure.count - 1, 10), longest)))
