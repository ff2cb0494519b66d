"""The pools that `sandboxctl up` installs and config/samples holds."""

from api import SandboxTemplate, SandboxWarmPool
from api.model import Json
from api.sandboxd import KERNEL_IMPORTS_VARIABLE
from api.sandboxes.images import INTERPRETER_IMAGE, RUNTIME_IMAGE, RUNTIME_USER, SANDBOXD, WORKSPACE
from controller.operator.component import manifest
from dataplane import ports

POOL = "python"
POOL_SIZE = 2
E2B_POOLS = ("base", "code-interpreter-v1")  # the templates that E2B's SDKs ask for by default


def e2b_pools() -> list[Json]:
    template, pool = sample_pool(INTERPRETER_IMAGE, name=E2B_POOLS[1])
    [container] = template["spec"]["podTemplate"]["spec"]["containers"]
    container["command"] = [SANDBOXD]  # by which the controller knows that the image has it
    container["env"] += [
        {"name": KERNEL_IMPORTS_VARIABLE, "value": "pandas,matplotlib.pyplot"},
        {"name": "MPLCONFIGDIR", "value": "/tmp/.matplotlib"},  # or its cache is in the workspace
    ]
    return [*sample_pool(name=E2B_POOLS[0]), template, pool]


def sample_pool(
    image: str = RUNTIME_IMAGE, *, name: str = POOL, openshift: bool = False
) -> list[Json]:
    """OpenShift fills in the user and the group, and refuses a pod that names its own."""
    identity = {} if openshift else {"runAsUser": RUNTIME_USER, "fsGroup": RUNTIME_USER}
    volume = {
        "metadata": {"name": "workspace"},
        "spec": {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Gi"}}},
    }
    template = {"podTemplate": {"spec": _pod(image, identity)}, "volumeClaimTemplates": [volume]}
    pool = {"replicas": POOL_SIZE, "sandboxTemplateRef": {"name": name}}
    version = SandboxWarmPool.info.api_version
    return [
        manifest(version, SandboxTemplate.info.kind, {"name": name}, spec=template),
        manifest(version, SandboxWarmPool.info.kind, {"name": name}, spec=pool),
    ]


def _pod(image: str, identity: Json) -> Json:
    container = {
        "name": "python",
        "image": image,
        "env": [{"name": "SANDBOX_EXEC_TIMEOUT_SECONDS", "value": "3600"}],
        "ports": [
            {"name": "http", "containerPort": ports.SANDBOXD_HTTP},
            {"name": "rest", "containerPort": ports.SANDBOXD_REST},
            {"name": "grpc", "containerPort": ports.SANDBOXD_GRPC},
        ],
        # The only probe: a sandbox that its own code has slowed must stay reachable.
        "startupProbe": {
            "httpGet": {"path": "/", "port": "http"},
            "periodSeconds": 1,
            "failureThreshold": 120,
        },
        "securityContext": {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}},
        "volumeMounts": [{"name": "workspace", "mountPath": WORKSPACE}],
    }
    return {
        "securityContext": {
            "runAsNonRoot": True,
            **identity,
            "fsGroupChangePolicy": "OnRootMismatch",  # or each resume would change the files' modes
            "seccompProfile": {"type": "RuntimeDefault"},
        },
        "containers": [container],
    }
