"""Whether an idle sandbox may freeze, and whether it has. No I/O.

The router and sandboxd do the freezing, by the rules in the SandboxActivity's status.
"""

from datetime import datetime

from api import Sandbox
from api.sandboxes.activity import FreezeResult, Freezing
from api.sandboxes.idle import seconds_in
from controller.hibernation.idle_schedule import describe_use
from controller.hibernation.observed import Observed
from controller.podsecurity.runtime import probes_beside_sandboxd


def rules_of(seen: Observed, now: datetime) -> Freezing | None:
    rules = seen.rules
    if not (rules and rules.freeze_after) or seen.held(now) or _why_never(seen.sandbox):
        return None
    return Freezing(after_seconds=seconds_in(rules.freeze_after) or 0, with_jobs=rules.freeze_jobs)


def is_frozen(seen: Observed, now: datetime) -> bool:
    result = _current_result(seen, now)
    return bool(result and result.frozen and any(pod.uid == result.pod_uid for pod in seen.pods))


def message(seen: Observed, now: datetime) -> str:
    if seen.rules and seen.rules.freeze_after and (why := _why_never(seen.sandbox)):
        return f"it is never frozen: {why}"
    if (result := _current_result(seen, now)) is None:
        return ""
    if result.failure:
        return f"not frozen: {result.failure}"
    if result.frozen:
        return "its background jobs are frozen too" if result.jobs else ""
    remedy = ", which idle.freezeJobs: true would freeze" if result.use == "job" else ""
    return f"kept from freezing by {describe_use(result.use)}{remedy}" if result.use else ""


def _current_result(seen: Observed, now: datetime) -> FreezeResult | None:
    """Any activity, or an edit of the rules, has ended the freeze that an earlier one tells of."""
    result, asked = (
        seen.activity.freeze_result,
        (seen.activity.metadata.generation, rules_of(seen, now)),
    )
    return result if result and (result.generation, result.rules) == asked else None


def _why_never(sandbox: Sandbox) -> str:
    probe = next(iter(probes_beside_sandboxd(sandbox)), None)
    return f"its {probe} would fail, or thaw it" if probe else ""
