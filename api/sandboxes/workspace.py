"""Where a Sandbox keeps its files, and whether they outlive its pod. No I/O."""

import itertools
import posixpath
from pathlib import PurePosixPath

from api.model import Json, unpack
from api.sandboxes.images import WORKSPACE
from api.sandboxes.sandbox import Sandbox, VolumeClaimTemplate

_ALIAS = "/app"  # the runtime image links it to the workspace
_ROOT_FLAG, ROOT_VARIABLE = "--root-dir", "SANDBOX_BASE_DIR"
# Any other type goes with the pod, is tied to one node, or may be either.
_LASTING_VOLUMES = {"persistentVolumeClaim", "nfs", "iscsi", "fc", "cephfs", "rbd", "azureFile"}


def workspace_of(sandbox: Sandbox) -> str:
    return _root_of(_first_container(unpack(sandbox.spec.pod_template.spec)))


def workspace_outlives_pod(sandbox: Sandbox, pod_spec: Json | None = None) -> bool:
    """Whether a new pod finds the files that the last one left in the workspace.

    Give the running pod's spec to judge that, which lacks any later edit of the template.
    """
    spec = unpack(sandbox.spec.pod_template.spec)
    container = _first_container(spec)
    claimed = {each.metadata.name for each in sandbox.spec.volume_claim_templates}
    if pod_spec is not None:  # admission may have put another container first
        spec, name = pod_spec, container.get("name")
        container = next((each for each in spec["containers"] if each["name"] == name), {})
    holder = _mount_of(container).get("name")
    lasting = {each["name"] for each in spec.get("volumes") or () if _LASTING_VOLUMES & each.keys()}
    return holder in lasting | claimed


def holding_volume(sandbox: Sandbox) -> VolumeClaimTemplate | None:
    """The one of its own volumes that the workspace is in."""
    name = _mount_of(_first_container(unpack(sandbox.spec.pod_template.spec))).get("name")
    return next((v for v in sandbox.spec.volume_claim_templates if v.metadata.name == name), None)


def workspace_volume(sandbox: Sandbox) -> VolumeClaimTemplate | None:
    """The same, if it holds nothing else."""
    container = _first_container(unpack(sandbox.spec.pod_template.spec))
    mount = _mount_of(container)
    is_whole = mount and _resolved(mount["mountPath"]) == _resolved(_root_of(container))
    is_part = mount.get("subPath") or mount.get("subPathExpr")
    return holding_volume(sandbox) if is_whole and not is_part else None


def is_workspace_shared(sandbox: Sandbox) -> bool:
    """Whether it is on a volume that was not made for this Sandbox."""
    if own := holding_volume(sandbox):
        return bool(unpack(own.spec).keys() & {"volumeName", "selector"})
    spec = unpack(sandbox.spec.pod_template.spec)
    name = _mount_of(_first_container(spec)).get("name")
    volumes = (each for each in spec.get("volumes") or () if each["name"] == name)
    return any(each.keys() - {"name", "emptyDir", "ephemeral"} for each in volumes)


def _mount_of(container: Json) -> Json:
    """The one that the workspace is in. Empty if there is none."""
    root = _resolved(_root_of(container))
    mounts = {_resolved(m["mountPath"]): m for m in container.get("volumeMounts") or ()}
    return next((mounts[path] for path in (root, *root.parents) if path in mounts), {})


def _root_of(container: Json) -> str:
    """As sandboxd finds it: by its flag, else its variable, else the default."""
    variables = {each["name"]: each.get("value") for each in container.get("env") or ()}
    root = variables.get(ROOT_VARIABLE) or WORKSPACE
    words = [*(container.get("command") or ()), *(container.get("args") or ())]
    for word, following in itertools.pairwise([*words, ""]):
        flag, _, value = word.partition("=")
        if flag == _ROOT_FLAG:
            root = value or following
    return posixpath.normpath(posixpath.join(container.get("workingDir") or WORKSPACE, root))


def _first_container(spec: Json) -> Json:
    return next(iter(spec.get("containers") or ()), {})


def _resolved(path: str) -> PurePosixPath:
    plain = PurePosixPath(posixpath.normpath(posixpath.join("/", path)))
    return WORKSPACE / plain.relative_to(_ALIAS) if plain.is_relative_to(_ALIAS) else plain
