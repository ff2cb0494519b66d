"""A Sandbox's status and conditions, from its children. No I/O. Clients compare these texts."""

from dataclasses import dataclass
from datetime import datetime

from api import Condition, Pod, Sandbox, Selector
from api.sandboxes.hibernation import NO_RECORD, Record
from api.sandboxes.sandbox import SandboxStatus
from api.sandboxes.snapshot import awaiting_condition
from controller import ReconcileError, TerminalError
from controller.sandbox.children import pod_selector
from controller.sandbox.hibernation import readiness
from controller.sandbox.pods import PodState, has_finished

_OUTCOMES = {
    "Succeeded": Condition.true("Finished", "PodSucceeded", "Pod completed successfully"),
    "Failed": Condition.true("Finished", "PodFailed", "Pod failed"),
}


@dataclass(frozen=True)
class Observed:
    """What one reconcile found, and what it failed to do."""

    pods: PodState
    has_service: bool | None = False
    """None if it could not be determined."""
    errors: tuple[ReconcileError, ...] = ()
    record: Record = NO_RECORD


def status_of(sandbox: Sandbox, found: Observed, domain: str, now: datetime) -> SandboxStatus:
    old, pod = sandbox.status, found.pods.pod
    # A new condition is one more pure function here. `with_conditions` stamps it.
    conditions = [_ready(sandbox, found), _suspended(sandbox, found), _scheduled(found.pods)]
    if finished := _finished(sandbox, pod):
        conditions.append(finished)
    has_service = bool(old.service) if found.has_service is None else found.has_service
    had_pod = old.selector or pod or found.pods.foreign
    return old.with_conditions(conditions, sandbox.metadata.generation, now).replace(
        service=sandbox.name if has_service else "",
        service_fqdn=f"{sandbox.name}.{sandbox.namespace}.svc.{domain}" if has_service else "",
        selector=str(Selector.of(pod_selector(sandbox))) if had_pod else "",
        pod_ips=tuple(address.ip for address in pod.status.pod_ips) if pod else (),
        node_name=pod.spec.node_name if pod else "",
    )


def expired_status(sandbox: Sandbox, now: datetime) -> SandboxStatus:
    conditions = [
        Condition.false(type_, "SandboxExpired", "Sandbox has expired")
        for type_ in ("Ready", "PodScheduled")
    ]
    return sandbox.status.with_conditions(conditions, sandbox.metadata.generation, now)


def _outcome(sandbox: Sandbox, pod: Pod | None) -> Condition | None:
    """How the current run ended. A pod that ends because it is being deleted did not finish."""
    if sandbox.suspended:
        return None
    if pod is None or pod.deleting:
        reason = sandbox.status.reason("Ready") if has_finished(sandbox) else ""
        return next((outcome for outcome in _OUTCOMES.values() if outcome.reason == reason), None)
    if pod.status.phase == "Failed" and sandbox.spec.failed_pod_policy == "Recreate":
        return None
    return _OUTCOMES.get(pod.status.phase)


def _finished(sandbox: Sandbox, pod: Pod | None) -> Condition | None:
    previous = sandbox.status.condition("Finished")
    if outcome := _outcome(sandbox, pod):
        return outcome
    if previous and pod and not (pod.ended or pod.deleting):
        return Condition.false("Finished", "NotFinished", "Pod has not finished")
    return previous


def _ready(sandbox: Sandbox, found: Observed) -> Condition:
    pods = found.pods
    if pods.duplicates:
        return _unready(
            "MultiplePods",
            f"multiple Pods ({pods.duplicates}) are controlled by this Sandbox;"
            " refusing to choose or create a Pod",
        )
    # Ahead of errors, because this reason is also the memory that the work is done.
    if outcome := _outcome(sandbox, pods.pod):
        cause = f": {pods.unmet_policy}" if pods.unmet_policy else ""
        return _unready(outcome.reason, outcome.message + cause)
    if found.errors:
        text = "\n".join(map(str, found.errors))
        if any(isinstance(error, TerminalError) for error in found.errors):
            return _unready("InvalidConfiguration", text)
        return _unready("ReconcilerError", f"Error seen: {text}")
    if sandbox.suspended:
        state = "suspending" if pods.pod or pods.foreign else "suspended"
        return _unready("SandboxSuspended", f"Sandbox is {state}")
    if found.record.hibernating:
        return readiness(found.record)
    if pods.pod and pods.pod.deleting:
        return _unready("PodTerminating", "Pod is terminating")
    if pods.unmet_policy:
        return pods.unmet_policy.condition()
    ready, awaiting = _dependencies(sandbox, found), awaiting_condition(sandbox)
    has_trouble = pods.pod and pods.pod.trouble
    return awaiting if awaiting and not has_trouble else ready


def _dependencies(sandbox: Sandbox, found: Observed) -> Condition:
    pod, lack = found.pods.pod, _what_the_pod_lacks(found.pods.pod)
    no_service = sandbox.spec.service and not found.has_service
    parts = [lack or "Pod is Ready"]
    if found.has_service or no_service:
        parts.append("Service does not exist" if no_service else "Service Exists")
    if not (lack or no_service):
        return Condition.true("Ready", "DependenciesReady", "; ".join(parts))
    if detail := found.pods.held_back or (pod and pod.trouble):
        parts.append(detail)
    return _unready("DependenciesNotReady", "; ".join(parts))


def _what_the_pod_lacks(pod: Pod | None) -> str:
    if pod is None:
        return "Pod does not exist"
    if pod.status.phase != "Running":
        return f"Pod exists with phase: {pod.status.phase}"
    if not pod.ready:
        return "Pod is Running but not Ready"
    return "" if pod.status.pod_ips else "Pod is Ready but has no podIPs yet"


def _unready(reason: str, message: str) -> Condition:
    return Condition.false("Ready", reason, message)


def _suspended(sandbox: Sandbox, found: Observed) -> Condition:
    pods = found.pods
    if not (sandbox.suspended or found.record.hibernating):
        return Condition.false("Suspended", "NotSuspended", "Sandbox is not suspended")
    if pods.undetermined:
        message = "Pod state is unknown. Sandbox suspension cannot be confirmed"
        return Condition.unknown("Suspended", "PodStateUnknown", message)
    if pods.foreign:
        message = "Refused to delete pod because it is not owned by this sandbox"
        return Condition.false("Suspended", "PodNotOwned", message)
    if pods.pod:
        message = "Pod is terminating. Sandbox is suspending"
        return Condition.false("Suspended", "PodTerminating", message)
    message = "Pod has been terminated. Sandbox is suspended"
    return Condition.true("Suspended", "PodTerminated", message)


def _scheduled(pods: PodState) -> Condition:
    if pods.undetermined:
        message = "Pod state is unknown. Pod scheduling cannot be determined"
        return Condition.unknown("PodScheduled", "PodSchedulingUnknown", message)
    if pods.pod is None:
        return Condition.false("PodScheduled", "PodAbsent", "Sandbox has no backing Pod")
    if pods.pod.deleting and not pods.pod.status.is_true("PodScheduled"):
        return Condition.false("PodScheduled", "PodTerminating", "Pod is terminating")
    if (reported := pods.pod.status.condition("PodScheduled")) is None:
        message = "Pod has not reported a PodScheduled condition yet"
        return Condition.unknown("PodScheduled", "PodSchedulingUnknown", message)
    fallback = "PodScheduled" if reported.status == "True" else "PodSchedulingUnknown"
    return reported.replace(reason=reported.reason or fallback, last_transition_time=None)
