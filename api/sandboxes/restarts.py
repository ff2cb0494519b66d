"""What to tell a sandbox's user after its processes were lost without anyone asking. No I/O."""

from api.core import Pod, StateDetail
from api.sandboxes.names import REPLACES

_LOST = "Its processes and background jobs were lost, and so were files outside volumes"


def last_restart(pod: Pod) -> str:
    """One sentence for what happened and one for what it cost. Empty if nothing did."""
    restart = container_restart(pod)
    return f"{restart}. {_LOST}." if restart else replacement_of(pod)


def container_restart(pod: Pod) -> str:
    for container in pod.status.container_statuses:
        if container.restarted:
            how = _how(container.last_state.terminated)
            return f'container "{container.name}" was restarted{how}'
    return ""


def _how(ended: StateDetail | None) -> str:
    if ended is None:
        return ", and its node no longer knows why"
    when = f" at {ended.finished_at}" if ended.finished_at else ""
    if ended.reason == "OOMKilled":
        return f"{when} after running out of memory (OOMKilled)"
    return f"{when} after exiting with {ended.exit_code} ({ended.reason})"


def replacement_of(pod: Pod) -> str:
    if not (why := pod.annotations.get(REPLACES)):
        return ""
    what = f"the sandbox's pod was replaced at {pod.created:%Y-%m-%dT%H:%M:%SZ}"
    return f"{what}, as the last one {why[:500]}. {_LOST} that outlive a pod."


def why_it_went(pod: Pod) -> str:
    """Completes "the last one ..."."""
    if (disruption := pod.status.condition("DisruptionTarget")) and disruption.status == "True":
        return f"was evicted ({disruption.reason}: {disruption.message})"
    if pod.status.reason_for_phase:
        return f"failed ({pod.status.reason_for_phase}: {pod.status.message})"
    return "was deleted" if pod.deleting or not pod.trouble else f"failed ({pod.trouble})"
