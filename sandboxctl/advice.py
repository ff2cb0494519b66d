"""What to do about each way of being stuck."""

from api import Resource, Sandbox, SandboxClaim, SandboxWarmPool
from api.quantities import EXCEEDED, shortage_in
from api.sandboxes import names
from api.sandboxes.hibernation import ARCHIVED, IDLE, RESTORING
from api.sandboxes.policy import POLICY_FAULTS
from api.sandboxes.short_form import short_form_of

NO_CONTROLLER = (
    "If this lasts, check that the controller is running, with --extensions for claims, pools and"
    " templates: kubectl -n agent-sandbox-system get pods"
)

_WAKE = (
    "A request through the router wakes it, and so does `sandboxctl resume -n {namespace} {name}`."
)
_ARCHIVE_TROUBLE = (
    'Check the storage, and the Secret "sandbox-archive". Nothing was deleted, and it is retried.'
)

MORE_MEMORY = "Raise the container's memory limit."

_BY_REASON = {
    "AwaitingFiles": "If this lasts, see `kubectl -n {namespace} get events,sandboxcopies`.",
    "ClaimExpired": "Release it, or get a new sandbox: sandboxctl extend -n {namespace} {name} 1h",
    "DedicatedNamespacesDisabled": "Ask the operator, or do without dedicatedNamespace.",
    "DetectionUnavailable": "Use another runtime or a newer node, or drop the policy's detection.",
    "LandlockUnavailable": "Use a newer node or another runtime, or set filesystem.bestEffort.",
    "NetworkPolicyConflict": "Do as the message says.",
    "NetworkPolicyNotEnforced": "Do as the message says.",
    "PolicyNotFound": "Create that SandboxPolicy in namespace {namespace}, or correct the name.",
    "PolicyViolated": "Remove what is named from the template, or from the webhook that adds it.",
    "RuntimeClassNotFound": "Install that runtime; `sandboxctl doctor` lists those that exist.",
    "SandboxdMissing": "Inject the runtime, or build the image from the runtime image.",
    "Refused": "Admission or a quota refused it. Change what is named.",
    "NameTaken": "Another object holds the name. Delete that, or use another name.",
    "EnvVarsInjectionRejected": "Use --env-for-commands, or change envVarsInjectionPolicy.",
    "InvalidConfiguration": "Correct the field that is named, in the template if there is one.",
    "InvalidMetadata": "Use sandbox.users.io/, or allow the key's domain in agent-sandbox-config.",
    "MultiplePods": "Delete all but one of the pods that the Sandbox controls.",
    "PodFailed": "Read the pod's log. To run it again, suspend and resume it.",
    "PodSucceeded": "Its command has ended. To run it again, suspend and resume it.",
    "PodTerminating": "Its pod is shutting down, and will be replaced.",
    "SandboxExpired": "Bring it back with `sandboxctl extend` on the Sandbox, or delete it.",
    "SandboxArchived": _WAKE,
    "SandboxIdle": _WAKE,
    "SandboxRestoring": "Its files are on their way. Follow it with `sandboxctl status`.",
    "SandboxMissing": "Its Sandbox was deleted. If the work had finished, release the claim.",
    "SandboxSuspended": "Resume it with `sandboxctl resume -n {namespace} {name}`.",
    "SnapshotNotFound": "Take that snapshot, or correct the template's sandbox.k8s.io/snapshot.",
    "TemplateNotFound": "Create the template that the pool names.",
    "WarmPoolNotFound": "Create the pool, or correct its name.",
    "VolumeClaimTemplatesError": "Correct them, or the template's volumeClaimTemplatesPolicy.",
}

# A claim that a caller waits for has these at the start of its message.
_REPORTED_AS_INVALID = (*POLICY_FAULTS, "DependenciesNotReady", "ReconcilerError")

# The first match wins.
_BY_TEXT = {
    ("ImagePull", "ErrImage", "InvalidImageName"): (
        "Correct the image's name, or give the node a way to pull it: imagePullSecrets,"
        " or `sandboxctl load` on a local cluster."
    ),
    ("OOMKilled",): MORE_MEMORY,
    ("CrashLoopBackOff", "exited with"): (
        "The container keeps exiting. Read why: `kubectl -n {namespace} logs -p {name}`."
    ),
    ("CreateContainerConfigError", "FailedMount"): (
        "Create the Secret, ConfigMap or volume that the pod refers to."
    ),
    ("must specify",): (
        "The namespace's ResourceQuota admits only pods that state those amounts. Add them to"
        " `resources` of each container that is named, or add a LimitRange with defaults."
    ),
    ("usage per", "limit to request ratio"): (
        "The namespace's LimitRange refused it. Bring its `resources` within what is named."
    ),
    ("status unknown for quota",): "The ResourceQuota is new, and is still being counted.",
    (EXCEEDED, "WarmPoolPreempted"): (
        "Raise the namespace's ResourceQuota, or release sandboxes. It is retried each minute."
    ),
    ("security context constraint",): (
        "OpenShift chooses each pod's user. Take runAsUser and fsGroup out of the pod template."
    ),
    ("PodSecurity", "denied"): "Admission refused it. Change the pod template to meet that policy.",
    ("PersistentVolumeClaim",): (
        "Its volume is not bound. Check the class: `kubectl -n {namespace} describe pvc`."
    ),
    ("Unschedulable", "unschedulable"): "No node fits. Add capacity, or lower the pod's requests.",
    ("egress gateway",): "Install it with `sandboxctl manifests --egress`, or see its log.",
    ("NetworkPolicy of SandboxPolicy",): "See why: kubectl -n {namespace} get sbxp -o wide",
    ("SchedulingGated",): "The pod waits for whoever set its scheduling gate.",
    ("is owned by", "cannot adopt", "is not controlled by"): (
        "Another object holds the name. Delete that, or use another name."
    ),
    ("NetworkPolicy",): "No pod starts until its template's NetworkPolicy is in force.",
    ("WarmPoolCapped",): "Lower spec.replicas, or ask the operator to raise the limit.",
    ("Unhealthy", "Running"): (
        "The container runs but fails its readiness probe. Check the probe and the log."
    ),
}


def has_archive_trouble(message: str) -> bool:
    return "; cannot " in message


def needs_an_edit(message: str) -> bool:
    """Whether a rejection will last until the pod's spec changes."""
    return any(clue in message for clue in ("must specify", "usage per", "violates PodSecurity"))


def advice_for(reason: str, text: str, obj: Resource) -> str:
    if (
        reason == "InvalidConfiguration"
        and (cause := text.partition(": ")[0]) in _REPORTED_AS_INVALID
    ):
        reason = cause
    if reason == "InvalidConfiguration" and text.startswith(SandboxWarmPool.info.kind):
        return "Correct the annotation of the pool that is named."
    matches = (_BY_TEXT[clues] for clues in _BY_TEXT if any(clue in text for clue in clues))
    if reason == "InvalidMetadata" and text.startswith(names.POLICY):
        return f"Choose one of those, or add it to the template's {names.ALLOWED_POLICIES}."
    if reason == "InvalidMetadata" and "SandboxPolicy" in text:
        return "Put its label back, or make a new claim with that policy."
    if reason in (IDLE, ARCHIVED, RESTORING) and has_archive_trouble(text):
        return _ARCHIVE_TROUBLE
    if (shortage := shortage_in(text)) and not shortage.could_fit:
        return "It alone asks for more than the namespace's ResourceQuota. Lower it, or raise that."
    advice = _BY_REASON.get(reason) or next(matches, "It is still starting; look again shortly.")
    return advice.format(namespace=obj.namespace, name=obj.name)


def how_a_fix_applies(sandbox: Sandbox) -> str:
    """An edit to a pod spec never reaches a pod that exists."""
    if sandbox.controller_key(SandboxWarmPool):
        return "Once the template is edited, the pool replaces this member."
    if sandbox.controller_key(SandboxClaim):
        return "An edit to the template does not reach this sandbox: release it and claim again."
    if short_form_of(sandbox):
        return "After editing the short form, suspend and resume it; for storage, create another."
    return "After editing the Sandbox, delete its pod to apply the edit."
