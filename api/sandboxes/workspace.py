"""Where a Sandbox keeps its files, and whether they outlive its pod. No I/O."""

import itertools
import posixpath
from pathlib import PurePosixPath

from api.model import Json, unpack
from api.sandboxes.images import WORKSPACE
from api.sandboxes.sandbox import Sandbox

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
    root = _resolved(_root_of(container))
    mounts = {_resolved(m["mountPath"]): m["name"] for m in container.get("volumeMounts") or ()}
    holder = next((mounts[path] for path in (root, *root.parents) if path in mounts), None)
    lasting = {each["name"] for each in spec.get("volumes") or () if _LASTING_VOLUMES & each.keys()}
    return holder in lasting | claimed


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
