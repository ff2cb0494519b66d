"""How a pod spec falls short of a policy. No I/O."""

from collections.abc import Iterator, Mapping

from api import SandboxPolicySpec
from api.crd.schema import unknown_pod_fields
from api.model import Json
from api.sandboxes.hibernation import ARCHIVE_SECRET, ARCHIVER_ACCOUNT
from api.sandboxes.images import FILESYSTEM_VARIABLE
from controller.podsecurity.egress_proxy import is_for_gateway
from controller.podsecurity.hardening import containers_of, required_context

# Those of the `restricted` Pod Security level. The others reach the node or the network past it.
_VOLUME_TYPES = frozenset(
    {"configMap", "csi", "downwardAPI", "emptyDir", "ephemeral", "image"}
    | {"persistentVolumeClaim", "projected", "secret"}
)
_IDENTITIES = ("serviceAccountToken", "podCertificate")
_SELINUX_TYPES = ("", "container_t", "container_init_t", "container_kvm_t", "container_engine_t")
_APPARMOR_ANNOTATION = "container.apparmor.security.beta.kubernetes.io/"
_MORE_NETWORKS = ("k8s.v1.cni.cncf.io/networks", "v1.multus-cni.io/default-network")
_ARCHIVE_KEYS = f'Secret "{ARCHIVE_SECRET}", which opens every archive of the namespace'


def violations(spec: Json, annotations: Mapping[str, str], policy: SandboxPolicySpec) -> list[str]:
    found = [*_of_pod(spec), *_of_volumes(spec), *_of_annotations(annotations)]
    found += uses_of_archive_secret(spec)
    for container in containers_of(spec):
        own = container.get("securityContext") or {}
        context = (spec.get("securityContext") or {}) | own
        faults = [*_privileges(container, own), *_identity(context, policy)]
        found += [f'container "{container["name"]}" {fault}' for fault in faults]
    return found


def refusals(spec: Json, annotations: Mapping[str, str], policy: SandboxPolicySpec) -> list[str]:
    """Why a hardened pod may not be created. One that exists has a node by right."""
    placed = ["nodeName would bypass the scheduling gate"] if spec.get("nodeName") else []
    unknown = [f"{path} is unknown, so it cannot be checked" for path in unknown_pod_fields(spec)]
    return [*violations(spec, annotations, policy), *placed, *unknown]


def uses_of_archive_secret(spec: Json) -> Iterator[str]:
    if ARCHIVER_ACCOUNT in (spec.get("serviceAccountName"), spec.get("serviceAccount")):
        yield f'ServiceAccount "{ARCHIVER_ACCOUNT}" may reach every archive of the namespace'
    for volume in spec.get("volumes") or ():
        if ARCHIVE_SECRET in _secrets_in(volume):
            yield f'volume "{volume["name"]}" holds {_ARCHIVE_KEYS}'
    for container in containers_of(spec):
        if ARCHIVE_SECRET in _secrets_in([container.get("env"), container.get("envFrom")]):
            yield f'container "{container["name"]}" has a variable from {_ARCHIVE_KEYS}'


def alterations(admitted: Json, wanted: Json) -> list[str]:
    """Where admission has changed the runtime, or how sandboxd is started."""
    found = []
    if (runtime := wanted.get("runtimeClassName")) not in (None, admitted.get("runtimeClassName")):
        found.append(f'runtimeClassName is not "{runtime}"')
    main = wanted["containers"][0]
    kept = [c for c in admitted["containers"] if c["name"] == main["name"]]
    if [_launch(container) for container in kept] != [_launch(main)]:
        found.append(f'container "{main["name"]}" is not started as the policy needs')
    return found


def _launch(container: Json) -> object:
    """Mutations of any other command are no business of ours."""
    command = container.get("command") or []
    rules = [
        v
        for v in container.get("env") or ()
        if v["name"] == FILESYSTEM_VARIABLE or is_for_gateway(v)
    ]
    return rules, command if command and command[0].endswith("/sandboxd") else None


def _of_pod(spec: Json) -> Iterator[str]:
    yield from (
        f"{field} is set" for field in ("hostNetwork", "hostPID", "hostIPC") if spec.get(field)
    )
    if spec.get("automountServiceAccountToken") is not False:
        yield "automountServiceAccountToken is not false"


def _of_volumes(spec: Json) -> Iterator[str]:
    for volume in spec.get("volumes") or ():
        for type_ in sorted(volume.keys() - _VOLUME_TYPES - {"name"}):
            yield f'volume "{volume["name"]}" is of type {type_}'
        sources = (volume.get("projected") or {}).get("sources") or ()
        for identity in _IDENTITIES:
            if any(identity in source for source in sources):
                yield f'volume "{volume["name"]}" holds a {identity}'


def _secrets_in(node: object, key: str = "") -> Iterator[str]:
    """By the shape of a reference, so that no type of volume is overlooked."""
    if isinstance(node, list):
        for item in node:
            yield from _secrets_in(item, key)
    elif isinstance(node, dict):
        if "secret" in key.lower():
            yield node.get("name", "")
        yield node.get("secretName", "")
        for name, value in node.items():
            yield from _secrets_in(value, name)


def _of_annotations(annotations: Mapping[str, str]) -> Iterator[str]:
    for key, value in annotations.items():
        if key in _MORE_NETWORKS:
            yield f"annotation {key} attaches a network that NetworkPolicy does not cover"
        if key.startswith(_APPARMOR_ANNOTATION) and value == "unconfined":
            yield f"annotation {key} turns AppArmor off"


def _privileges(container: Json, own: Json) -> Iterator[str]:
    capabilities = own.get("capabilities") or {}
    if own.get("privileged"):
        yield "is privileged"
    if own.get("allowPrivilegeEscalation") is not False:
        yield "allows privilege escalation"
    if added := capabilities.get("add"):
        yield f"adds the capabilities {', '.join(added)}"
    if "ALL" not in (capabilities.get("drop") or ()):
        yield "does not drop ALL capabilities"
    if own.get("procMount", "Default") != "Default":
        yield "unmasks /proc"
    if any(port.get("hostPort") for port in container.get("ports") or ()):
        yield "has a hostPort"


def _identity(context: Json, policy: SandboxPolicySpec) -> Iterator[str]:
    if not context.get("runAsNonRoot") or context.get("runAsUser") == 0:
        yield "may run as root"
    if (context.get("seccompProfile") or {}).get("type") not in ("RuntimeDefault", "Localhost"):
        yield "has no seccomp profile"
    if (context.get("appArmorProfile") or {}).get("type") == "Unconfined":
        yield "turns AppArmor off"
    if (context.get("seLinuxOptions") or {}).get("type", "") not in _SELINUX_TYPES:
        yield "has an SELinux type of its own"
    if (context.get("windowsOptions") or {}).get("hostProcess"):
        yield "is a host process"
    for field, value in required_context(policy).items():
        if context.get(field) != value:
            yield f"has another {field} than the policy's"
