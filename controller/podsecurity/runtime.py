"""Give a pod what sandboxd needs: itself if asked, a probe, and shared memory. No I/O."""

from api import Resource, Sandbox, ShortSandbox, unpack
from api.model import Json
from api.quantities import parse_quantity
from api.sandboxes import names
from api.sandboxes.images import (
    PORTABLE_RUNTIME,
    SANDBOXD,
    SANDBOXD_LAST_PORT,
    SANDBOXD_PORTS,
    WORKSPACE,
)
from api.sandboxes.policy import marked_with
from api.sandboxes.workspace import ROOT_VARIABLE, workspace_outlives_pod
from controller import WaitingError

# The only probe: a sandbox that its own code has slowed must stay reachable.
STARTUP_PROBE = {"periodSeconds": 1, "failureThreshold": 600}

_NAME, _MOUNT = "sandboxd", "/.sandboxd"
# The first is glibc's loader. Started so, it takes no library from the image.
_LAUNCH = [
    *(f"{_MOUNT}/sandboxd", "--inhibit-cache", "--library-path", f"{_MOUNT}/lib"),
    *(f"{_MOUNT}/bin/python3", "-I", "-B", "-X", "utf8", "-m", "dataplane.sandboxd", "--injected"),
]
_SHM = "/dev/shm"
_SHM_WITHOUT_A_LIMIT = 2**30
_DEFAULT_SHM_BYTES = 64 * 2**20
_IDENTITY = ("runAsUser", "runAsGroup", "runAsNonRoot", "seccompProfile", "seLinuxOptions")


def injection_of(obj: Resource) -> str:
    """As it was written, but in lower case. Empty if it is absent or false."""
    value = (marked_with(obj, names.INJECT_RUNTIME) or "").strip().lower()
    return "" if value == "false" else value


def start_injected_runtime(spec: Json, sandbox: Sandbox) -> None:
    """Changes `spec` in place. Call it before a policy adds flags, and `add_runtime` after that."""
    if (value := injection_of(sandbox)) not in ("", "true"):
        message = f'{names.INJECT_RUNTIME} must be "true" or "false", not "{value[:63]}"'
        raise WaitingError("InvalidConfiguration", message)
    if value and spec.get("containers"):
        container = spec["containers"][0]
        container["command"] = [SANDBOXD, "--", *(container.get("command") or ())]


def add_runtime(spec: Json, sandbox: Sandbox, runtime_image: str) -> None:
    """Changes `spec` in place. A pod that may run no sandboxd stays as it was written."""
    if not spec.get("containers"):
        return
    container = spec["containers"][0]
    if has_sandboxd := _has_sandboxd(container, runtime_image):
        _add_probe(container)
    if has_sandboxd or _is_of_a_short_form(sandbox):
        _add_shared_memory(spec, container)
    if injection_of(sandbox):
        _inject(spec, container, runtime_image, workspace_outlives_pod(sandbox))


def is_ready_once_listening(spec: Json, runtime_image: str) -> bool:
    """Whether its readiness says only that sandboxd has opened its last port."""
    [container, *others] = spec.get("containers") or [{}]
    if others or spec.get("readinessGates") or container.get("readinessProbe"):
        return False
    if not _has_sandboxd(container, runtime_image):
        return False
    return _sandboxd_port_of(container.get("startupProbe") or {}, container) == SANDBOXD_LAST_PORT


def probes_beside_sandboxd(sandbox: Sandbox) -> list[str]:
    """The periodic probes of its first container that another process than sandboxd must answer."""
    [container, *_] = unpack(sandbox.spec.pod_template.spec).get("containers") or [{}]
    periodic = (name for name in ("livenessProbe", "readinessProbe") if container.get(name))
    return [name for name in periodic if not _sandboxd_port_of(container[name], container)]


def _sandboxd_port_of(probe: Json, container: Json) -> int | None:
    check = probe.get("tcpSocket") or probe.get("httpGet") or {}
    named = {each.get("name"): each.get("containerPort") for each in container.get("ports") or ()}
    port: int | None = named.get(check["port"], check["port"]) if "port" in check else None
    is_health = check.get("path", "/") in ("/", "/v1/health")
    return port if port in SANDBOXD_PORTS and is_health else None


def _has_sandboxd(container: Json, runtime_image: str) -> bool:
    program = next(iter(container.get("command") or ()), None)
    return program in (SANDBOXD, _LAUNCH[0]) if program else container.get("image") == runtime_image


def _is_of_a_short_form(sandbox: Sandbox) -> bool:
    return bool(sandbox.controller_key(ShortSandbox)) or names.SHORT_FORM in sandbox.annotations


def _add_probe(container: Json) -> None:
    words = " ".join([*(container.get("command") or ()), *(container.get("args") or ())])
    moved = "-http-port" in words or "-listen-host" in words
    if not (moved or container.get("startupProbe") or container.get("readinessProbe")):
        container["startupProbe"] = {"tcpSocket": {"port": SANDBOXD_LAST_PORT}, **STARTUP_PROBE}


def _add_shared_memory(spec: Json, container: Json) -> None:
    """Half of the memory, as Linux gives it. Then files there cannot fill the container alone."""
    limit = ((container.get("resources") or {}).get("limits") or {}).get("memory")
    try:
        size = int(parse_quantity(limit)) // 2 if limit else _SHM_WITHOUT_A_LIMIT
    except (ValueError, ArithmeticError):  # the API server will say what is wrong with it
        return
    # The runtime's own is shared with the other containers, and ours would not be.
    is_alone = len(spec["containers"]) == 1 and not spec.get("hostIPC")
    sidecars = any(each.get("restartPolicy") for each in spec.get("initContainers") or ())
    if is_alone and not sidecars and size > _DEFAULT_SHM_BYTES and not _is_mounted(container, _SHM):
        _mount(spec, container, "sandboxd-shm", _SHM, {"medium": "Memory", "sizeLimit": str(size)})


def _inject(spec: Json, container: Json, runtime_image: str, keeps_files: bool) -> None:
    has_home = any(each["name"] == "HOME" for each in container.get("env") or ())
    flags = ["--home-in-root"] if keeps_files and not has_home else []
    container["command"] = [*_LAUNCH, *flags, *container["command"][1:]]
    container.setdefault("terminationMessagePolicy", "FallbackToLogsOnError")
    has_root = any(each["name"] == ROOT_VARIABLE for each in container.get("env") or ())
    if not (has_root or _is_mounted(container, WORKSPACE)):
        _mount(spec, container, "sandboxd-workspace", WORKSPACE, {})
    _mount(spec, container, _NAME, _MOUNT, {}, readOnly=True)
    own = container.get("securityContext") or {}
    installer = {
        "name": f"install-{_NAME}",
        "image": runtime_image,
        "command": ["cp", "-Rf", f"{PORTABLE_RUNTIME}/.", _MOUNT],
        "volumeMounts": [{"name": _NAME, "mountPath": _MOUNT}],
        # A quota demands some, and these add nothing to the pod's.
        "resources": container.get("resources") or {},
        "securityContext": {
            **{field: own[field] for field in _IDENTITY if field in own},
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "readOnlyRootFilesystem": True,
        },
    }
    spec["initContainers"] = [installer, *(spec.get("initContainers") or ())]


def _is_mounted(container: Json, path: str) -> bool:
    return any(m["mountPath"].rstrip("/") == path for m in container.get("volumeMounts") or ())


def _mount(spec: Json, container: Json, name: str, path: str, source: Json, **more: bool) -> None:
    spec["volumes"] = [*(spec.get("volumes") or ()), {"name": name, "emptyDir": source}]
    mount = {"name": name, "mountPath": path, **more}
    container["volumeMounts"] = [*(container.get("volumeMounts") or ()), mount]
