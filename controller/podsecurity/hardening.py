"""Add to a pod spec what its policy asks for. No I/O.

What the spec says to the contrary is left as it is, to be reported rather than overruled.
"""

import posixpath

import msgspec

from api import FilesystemRules, SandboxPolicySpec
from api.model import Json
from api.sandboxes.images import FILESYSTEM_VARIABLE, SANDBOXD
from controller.podsecurity.egress_proxy import BUNDLE_FOLDER, use_gateway
from controller.podsecurity.supervision import supervision_of


def harden(spec: Json, policy: SandboxPolicySpec) -> None:
    """Changes `spec` in place."""
    spec.setdefault("automountServiceAccountToken", False)
    context = spec.setdefault("securityContext", {})
    context.setdefault("runAsNonRoot", True)
    context.setdefault("seccompProfile", {"type": "RuntimeDefault"})
    context |= required_context(policy)
    if policy.process.run_as_user:
        context.setdefault("runAsGroup", policy.process.run_as_user)  # or it would be root's
    for container in containers_of(spec):
        own = container.setdefault("securityContext", {})
        own.setdefault("allowPrivilegeEscalation", False)
        own.setdefault("capabilities", {})["drop"] = ["ALL"]
    if policy.egress:
        use_gateway(spec, containers_of(spec), policy.egress)
    if (supervision := supervision_of(policy)) and spec.get("containers"):
        start_with_sandboxd(spec["containers"][0], f"--supervise={literal(supervision)}")
        spec["containers"][0]["terminationMessagePolicy"] = "FallbackToLogsOnError"
    if (rules := policy.filesystem) and spec.get("containers"):
        needed = (BUNDLE_FOLDER,) if policy.egress else ()
        _pass_to_sandboxd(
            spec["containers"][0], rules.replace(read_only=(*rules.read_only, *needed))
        )


def required_context(policy: SandboxPolicySpec) -> Json:
    """The fields of a security context that the policy spells out."""
    process = policy.process
    fields = {
        "runAsUser": process.run_as_user,
        "seccompProfile": _profile(process.seccomp_profile),
        "appArmorProfile": _profile(process.app_armor_profile),
    }
    return {name: value for name, value in fields.items() if value}


def containers_of(spec: Json) -> list[Json]:
    kinds = ("containers", "initContainers", "ephemeralContainers")
    return [container for kind in kinds for container in spec.get(kind) or ()]


def start_with_sandboxd(container: Json, flag: str) -> None:
    """Makes sandboxd its first process, with this flag. A command of its own runs under that."""
    command = container.get("command") or [SANDBOXD]
    rest = command[1:] if posixpath.basename(command[0]) == "sandboxd" else ["--", *command]
    container["command"] = [SANDBOXD, flag, *rest]


def literal(text: str) -> str:
    """The kubelet expands $(NAME) in commands and variables, and reads $$ as $."""
    return text.replace("$", "$$")


def _profile(name: str) -> Json | None:
    if name == "RuntimeDefault":
        return {"type": name}
    return {"type": "Localhost", "localhostProfile": name} if name else None


def _pass_to_sandboxd(container: Json, rules: FilesystemRules) -> None:
    given = {
        "readOnly": rules.read_only,
        "writable": rules.writable,
        "bestEffort": rules.best_effort,
    }
    text = literal(msgspec.json.encode(given).decode())
    if rules.best_effort:
        others = [v for v in container.get("env") or () if v["name"] != FILESYSTEM_VARIABLE]
        container["env"] = [*others, {"name": FILESYSTEM_VARIABLE, "value": text}]
        return
    # As the entry point, so that nothing runs in an image that lacks it.
    start_with_sandboxd(container, f"--filesystem={text}")
    container["terminationMessagePolicy"] = "FallbackToLogsOnError"
