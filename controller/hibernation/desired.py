"""The archiver pod, which runs one job with `sandbox-archiver`, and how it ended. No I/O."""

from collections.abc import Sequence

import msgspec

from api import ObjectMeta, Pod, Resource, Sandbox, unpack
from api.model import Json
from api.sandboxes import names
from api.sandboxes.hibernation import ARCHIVE_SECRET, Job, Record
from api.sandboxes.images import pull_secret_field
from api.sandboxes.mesh import NO_MESH_ANNOTATIONS, NO_MESH_LABELS
from api.sandboxes.sandbox import volume_key
from controller import controller_reference
from controller.hibernation.records import Outcome, pod_failed
from controller.settings import Settings

OBJECTS = f"{names.OUR_GROUP}/objects"

CONTAINER = "archiver"
# The hash label keeps the pod in a narrowed cache. No Service selects this value.
LABELS = {names.ARCHIVER: "true", names.NAME_HASH: "archiver", **NO_MESH_LABELS}

_ROOT = "/archive"
_LONGEST_JOB_SECONDS = 6 * 3600
# To read any file, and make it again with its owner and mode. Pod Security's baseline allows them.
_CAPABILITIES = ["CHOWN", "DAC_OVERRIDE", "FOWNER", "FSETID", "MKNOD", "SETFCAP"]
# Labels and annotations that would be wrong on a restored object.
_NOT_ARCHIVED = {
    "kubectl.kubernetes.io/last-applied-configuration",
    "sandbox.k8s.io/touched-at-version",
    names.ARCHIVE_REQUESTED,
    names.AWAITING_FILES,
    names.CLAIM_UID,
    names.CLIENT_REQUESTED_AT,
    names.FIRST_OBSERVED_AT,
    names.FIRST_READY_AT,
    names.HIBERNATION,
    names.OUTDATED_POD,
    names.POD_NAME,
    names.SANDBOX_NAME,
    names.TRACE_CONTEXT,
    names.VOLUME_SOURCE,
    names.WEBHOOK_OBSERVED_AT,
}


def archiver_metadata(sandbox: Sandbox, record: Record, objects: Sequence[Resource]) -> ObjectMeta:
    """`objects` are stored in the archive, beside the files."""
    stored = {"objects": [_portable(each) for each in objects], "capacities": record.capacities}
    owner = controller_reference(sandbox).replace(controller=False, block_owner_deletion=False)
    return ObjectMeta(
        name=record.pod_name,
        namespace=sandbox.namespace,
        labels=LABELS,
        annotations={
            OBJECTS: msgspec.json.encode(stored if objects else {}).decode(),
            **NO_MESH_ANNOTATIONS,
        },
        owner_references=(owner,),
    )


def job_spec(sandbox: Sandbox, record: Record, job: Job, settings: Settings) -> Json:
    """It has a scheduling gate, so that a create that arrives after its job is over never runs."""
    # On OpenShift the sandbox, too, runs as whatever user its namespace has.
    flags = ["--adopt-files"] if settings.platform.openshift else []
    arguments = [*flags, *_arguments(record, job)]
    spec = archiver_spec(settings.archiver_image, sandbox.namespace, arguments)
    theirs = unpack(sandbox.spec.pod_template.spec)
    secrets = (each.get("name") for each in theirs.get("imagePullSecrets", ()))
    spec |= pull_secret_field([*settings.image_pull_secrets, *filter(None, secrets)])
    if "tolerations" in theirs:
        spec["tolerations"] = theirs["tolerations"]
    if job.mounts_volumes:
        _mount_volumes(spec, sandbox, read_only=job.verb == "save")
        # A new volume is made where its first pod runs, and the sandbox must be able to follow.
        if "nodeSelector" in theirs:
            spec["nodeSelector"] = theirs["nodeSelector"]
        if nodes := theirs.get("affinity", {}).get("nodeAffinity"):
            spec["affinity"] = {"nodeAffinity": nodes}
    return spec | {"schedulingGates": [{"name": names.ARCHIVER}]}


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
        # Optional, so that the archiver runs and says what is missing.
        "secret": (f"{_ROOT}/secret", {"secret": {"secretName": ARCHIVE_SECRET, "optional": True}}),
    }
    container = {
        "name": CONTAINER,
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
        "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
    }


def run_as_root(spec: Json) -> None:
    spec["securityContext"] |= {"runAsNonRoot": False, "runAsUser": 0, "runAsGroup": 0}
    spec["containers"][0]["securityContext"]["capabilities"]["add"] = _CAPABILITIES


def run_as_owner(spec: Json, sandbox: Sandbox, job: Job, policy_user: int | None) -> None:
    """If only the sandbox's image names its user, a first job finds that out from the files."""
    theirs = unpack(sandbox.spec.pod_template.spec)
    first: Json = next(iter(theirs.get("containers") or ()), {})
    context = theirs.get("securityContext", {}) | first.get("securityContext", {})
    if policy_user:
        context = {"runAsGroup": policy_user, **context, "runAsUser": policy_user}
    if job.user:
        context |= {"runAsUser": job.user, "supplementalGroups": job.groups}
    if context.get("runAsUser") == 0:  # beside runAsNonRoot, the kubelet would never start it
        del context["runAsUser"]
    fields = ("runAsUser", "runAsGroup", "fsGroup", "supplementalGroups")
    spec["securityContext"] |= {field: context[field] for field in fields if field in context}
    spec["securityContext"]["fsGroupChangePolicy"] = "OnRootMismatch"


def outcome_of(pod: Pod) -> Outcome | None:
    """By its container, which the kubelet reports a second or more before the pod's phase."""
    own = (status for status in pod.status.container_statuses if status.name == CONTAINER)
    ended = next((status.state.terminated for status in own), None)
    if ended is None:
        return pod_failed("the archiver pod was evicted, or ran out of time") if pod.ended else None
    try:
        outcome = msgspec.json.decode(ended.message, type=Outcome)
        if bool(outcome.reason) == bool(ended.exit_code):
            return outcome
    except msgspec.DecodeError:
        pass
    detail = f": {ended.message[:300]}" if ended.message else ""
    return pod_failed(f"the archiver exited with {ended.exit_code} ({ended.reason}){detail}")


def why_waiting(pod: Pod) -> str:
    scheduled = pod.status.condition("PodScheduled")
    unschedulable = scheduled and scheduled.reason == "Unschedulable" and scheduled.message
    return pod.trouble or unschedulable or ""


def _mount_volumes(spec: Json, sandbox: Sandbox, *, read_only: bool) -> None:
    for index, template in enumerate(sandbox.spec.volume_claim_templates):
        name, claim = f"volume-{index}", {"claimName": volume_key(sandbox, template).name}
        path = f"{_ROOT}/volumes/{template.metadata.name}"
        spec["volumes"].append({"name": name, "persistentVolumeClaim": claim})
        mount = {"name": name, "mountPath": path, "readOnly": read_only}
        # A save also tries, with a file of its own, whether owners could be restored.
        for_the_trial = {"name": name, "mountPath": f"{_ROOT}/writable/{template.metadata.name}"}
        spec["containers"][0]["volumeMounts"] += [mount, for_the_trial] if read_only else [mount]


def _arguments(record: Record, job: Job) -> list[str]:
    if job.verb == "check":
        return ["check", record.family]
    if job.verb == "save":
        return ["save", f"{record.family}/{job.number}", str(record.swept)]
    if job.verb == "remove":
        return ["remove", record.family, str(record.swept), str(record.last_written)]
    assert record.archive
    pinned = [record.archive.snapshot] if job.verb == "restore" else []
    return [job.verb, record.archive.id, *pinned]


def _portable(obj: Resource) -> Json:
    manifest = obj.manifest()
    manifest.pop("status", None)
    manifest["metadata"] = {"name": obj.name} | {
        field: {key: value for key, value in entries.items() if key not in _NOT_ARCHIVED}
        for field, entries in (("labels", obj.labels), ("annotations", obj.annotations))
    }
    return manifest
