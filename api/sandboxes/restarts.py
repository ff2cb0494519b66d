"""What to tell a sandbox's user after its processes were lost without anyone asking. No I/O."""

from api.core import Pod
from api.sandboxes.names import REPLACES

_LOST = "Its processes and background jobs were lost, and so were files outside volumes"


def last_restart(pod: Pod) -> str:
    """One sentence for what happened and one for what it cost. Empty if nothing did."""
    for container in pod.status.container_statuses:
        if ended := container.last_state.terminated:
            when = f" at {ended.finished_at}" if ended.finished_at else ""
            why = f"exiting with {ended.exit_code} ({ended.reason})"
            if ended.reason == "OOMKilled":
                why = "running out of memory (OOMKilled)"
            return f'container "{container.name}" was restarted{when} after {why}. {_LOST}.'
    return replacement_of(pod)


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
