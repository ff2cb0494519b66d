"""The pod that runs `sandbox-archiver`, and how it ended. No I/O."""

from collections.abc import Sequence

import msgspec

from api import Model, Pod, Sandbox, unpack
from api.model import Json
from api.sandboxes import names
from api.sandboxes.hibernation import ARCHIVE_SECRET
from api.sandboxes.sandbox import volume_key

# The hash label keeps it in a narrowed cache. No Service selects this value.
LABELS = {names.ARCHIVER: "true", names.NAME_HASH: "archiver"}
OBJECTS = f"{names.OUR_GROUP}/objects"

_ROOT = "/archive"
_LONGEST_JOB_SECONDS = 6 * 3600
_NOBODY = 65532
# To read any file, and make it again with its owner and mode. Pod Security's baseline allows them.
_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP"]


class Outcome(Model):
    reason: str = ""
    """Empty if it succeeded."""
    message: str = ""
    untouched: bool = False
    """It failed before it stored anything."""
    snapshot: str = ""
    size: int = 0


def archiver_spec(image: str, namespace: str, arguments: Sequence[str]) -> Json:
    """With no volume of a sandbox, and no privilege."""
    given = {
        "path": "objects.json",
        "fieldRef": {"fieldPath": f"metadata.annotations['{OBJECTS}']"},
    }
    volumes: dict[str, tuple[str, Json]] = {
        "work": (_ROOT, {"emptyDir": {}}),
        "tmp": ("/tmp", {"emptyDir": {}}),
        "given": (f"{_ROOT}/given", {"downwardAPI": {"items": [given]}}),
        # Optional, so that the helper runs and says what is missing.
        "secret": (f"{_ROOT}/secret", {"secret": {"secretName": ARCHIVE_SECRET, "optional": True}}),
    }
    container = {
        "name": "archiver",
        "image": image,
        "command": ["sandbox-archiver", f"--namespace={namespace}", *arguments],
        "env": [{"name": "GOMAXPROCS", "value": "2"}],  # restic's memory grows with its threads
        "resources": {
            "requests": {"cpu": "100m", "memory": "256Mi"},
            "limits": {"cpu": "2", "memory": "1Gi"},
        },
        "securityContext": {
            "allowPrivilegeEscalation": False,
            "readOnlyRootFilesystem": True,
            "capabilities": {"drop": ["ALL"]},
        },
        "volumeMounts": [{"name": name, "mountPath": path} for name, (path, _) in volumes.items()],
    }
    return {
        "containers": [container],
        "volumes": [{"name": name, **source} for name, (_, source) in volumes.items()],
        "restartPolicy": "Never",
        "activeDeadlineSeconds": _LONGEST_JOB_SECONDS,
        "terminationGracePeriodSeconds": 5,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {
            "runAsNonRoot": True,
            "runAsUser": _NOBODY,
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }


def admit_like(spec: Json, sandbox: Sandbox) -> None:
    theirs = unpack(sandbox.spec.pod_template.spec)
    spec |= {name: theirs[name] for name in ("tolerations", "imagePullSecrets") if name in theirs}


def place_like(spec: Json, sandbox: Sandbox) -> None:
    """A new volume is made where its first pod runs, and the sandbox must be able to follow."""
    theirs = unpack(sandbox.spec.pod_template.spec)
    if "nodeSelector" in theirs:
        spec["nodeSelector"] = theirs["nodeSelector"]
    if nodes := theirs.get("affinity", {}).get("nodeAffinity"):
        spec["affinity"] = {"nodeAffinity": nodes}


def mount_volumes(spec: Json, sandbox: Sandbox, *, read_only: bool) -> None:
    for index, template in enumerate(sandbox.spec.volume_claim_templates):
        name, claim = f"volume-{index}", {"claimName": volume_key(sandbox, template).name}
        path = f"{_ROOT}/volumes/{template.metadata.name}"
        spec["volumes"].append({"name": name, "persistentVolumeClaim": claim})
        mount = {"name": name, "mountPath": path, "readOnly": read_only}
        spec["containers"][0]["volumeMounts"].append(mount)


def run_as_root(spec: Json) -> None:
    spec["securityContext"] |= {"runAsNonRoot": False, "runAsUser": 0, "runAsGroup": 0}
    spec["containers"][0]["securityContext"]["capabilities"]["add"] = _CAPABILITIES


def run_as_owner(spec: Json, sandbox: Sandbox, policys_user: int | None) -> None:
    theirs = unpack(sandbox.spec.pod_template.spec)
    first: Json = next(iter(theirs.get("containers") or ()), {})
    context = theirs.get("securityContext", {}) | first.get("securityContext", {})
    if policys_user:
        context = {"runAsGroup": policys_user, **context, "runAsUser": policys_user}
    if context.get("runAsUser") == 0:  # beside runAsNonRoot, the kubelet would never start it
        del context["runAsUser"]
    fields = ("runAsUser", "runAsGroup", "fsGroup", "supplementalGroups")
    spec["securityContext"] |= {field: context[field] for field in fields if field in context}
    spec["securityContext"]["fsGroupChangePolicy"] = "OnRootMismatch"


def outcome_of(pod: Pod) -> Outcome | None:
    """By its container, which the kubelet reports a second or more before the pod's phase."""
    ended = next((status.state.terminated for status in pod.status.container_statuses), None)
    if ended is None:
        return failed("the helper pod was evicted, or ran out of time") if pod.ended else None
    try:
        outcome = msgspec.json.decode(ended.message, type=Outcome)
        if bool(outcome.reason) == bool(ended.exit_code):
            return outcome
    except msgspec.DecodeError:
        pass
    detail = f": {ended.message[:300]}" if ended.message else ""
    return failed(f"the helper exited with {ended.exit_code} ({ended.reason}){detail}")


def why_waiting(pod: Pod) -> str:
    scheduled = pod.status.condition("PodScheduled")
    unschedulable = scheduled and scheduled.reason == "Unschedulable" and scheduled.message
    return pod.trouble or unschedulable or ""


def failed(message: str, *, untouched: bool = False) -> Outcome:
    return Outcome(reason="HelperFailed", message=message, untouched=untouched)
