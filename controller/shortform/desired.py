"""The Sandbox and the policy that a short form stands for. No I/O."""

import msgspec

from api import (
    IdleRules,
    ObjectMeta,
    PodTemplate,
    Sandbox,
    SandboxPolicy,
    SandboxPolicySpec,
    SandboxSpec,
    ShortSandbox,
    ShortSandboxSpec,
    VolumeClaimTemplate,
    VolumeMetadata,
)
from api.model import Json
from api.quantities import parse_quantity
from api.sandboxd import SERVICES_VARIABLE
from api.sandboxes import names
from api.sandboxes.images import (
    RUNTIME_USER,
    SANDBOXD,
    SANDBOXD_LAST_PORT,
    WORKSPACE,
    pull_secret_field,
)
from api.sandboxes.policy import first_written, policy_named_by
from controller import child_of
from controller.podsecurity.hardening import literal
from controller.podsecurity.runtime import STARTUP_PROBE
from controller.settings import Settings

_VOLUME = "workspace"
_MOST_CPU_RESERVED = "100m"
_LEAST_DISK = "16Mi"
_COMMAND_SECONDS = 3600
# For sandboxd, and for the process that compiles and runs a module.
_WASM_OVERHEAD_BYTES = 160 * 2**20


def metadata_for(short: ShortSandbox, name: str) -> ObjectMeta:
    """An owner reference cannot cross namespaces."""
    if not short.spec.dedicated_namespace:
        return child_of(short, name)
    origin = {names.SHORT_FORM: str(short.key)}
    return ObjectMeta(name=name, namespace=short.sandbox_key.namespace, annotations=origin)


def shared_policy_of(short: ShortSandbox) -> str | None:
    """The label counts here as on any other kind."""
    return short.spec.policy_ref.name if short.spec.policy_ref else policy_named_by(short)


def policy_name(short: ShortSandbox) -> str:
    """Its own has its UID, so as never to take the name of a policy that other pods are under."""
    shared = shared_policy_of(short)
    return f"{short.name[:54].rstrip('-')}-{short.uid[:8]}" if shared is None else shared


def new_policy(short: ShortSandbox, source: ShortSandbox | SandboxPolicy) -> SandboxPolicy:
    """With its source's age: admission takes our word for a copy, and may not have seen that."""
    rules = source.spec if isinstance(source, SandboxPolicy) else source.spec.policy
    if rules and rules.egress and short.spec.dedicated_namespace:  # they would name other Secrets
        rules = rules.replace(egress=rules.egress.replace(credentials=()))
    if rules and rules.idle and rules.idle.archive_after and short.spec.dedicated_namespace:
        rules = rules.replace(idle=_without_archive(rules.idle))
    metadata = metadata_for(short, policy_name(short))
    annotations = {
        **metadata.annotations,
        names.SOURCE_CREATED_AT: first_written(source).isoformat(),
    }
    return SandboxPolicy(
        metadata=metadata.replace(annotations=annotations), spec=rules or SandboxPolicySpec()
    )


def _without_archive(idle: IdleRules) -> IdleRules:
    """That needs the Secret at home. Files that were to be kept are then never deleted."""
    deletion = None if idle.keep_archive else idle.delete_after
    return idle.replace(archive_after=None, keep_archive=False, delete_after=deletion)


def new_sandbox(short: ShortSandbox, settings: Settings) -> Sandbox:
    spec, labels = short.spec, {names.POLICY: policy_name(short)}
    if spec.image or spec.inject_runtime:  # also when false, since a label is never taken off
        labels[names.INJECT_RUNTIME] = str(spec.inject_runtime).lower()
    return Sandbox(
        metadata=metadata_for(short, short.name).replace(labels=labels),
        spec=SandboxSpec(
            pod_template=PodTemplate(
                spec=_pod(spec, settings), metadata=spec.additional_pod_metadata
            ),
            volume_claim_templates=_volumes(spec),
            service=True,
            failed_pod_policy="Recreate",
            operating_mode=spec.operating_mode,
            shutdown_time=spec.shutdown_time,
        ),
    )


def new_placeholder(short: ShortSandbox) -> Sandbox:
    """Reserves the name in the short form's own namespace, and sends the router to the other."""
    never_run = PodTemplate(spec={"containers": [{"name": "none", "image": "none"}]})
    metadata = child_of(
        short, labels={names.POLICY: ""}, annotations={names.RUNS_IN: short.sandbox_key.namespace}
    )
    return Sandbox(
        metadata=metadata, spec=SandboxSpec(pod_template=never_run, operating_mode="Suspended")
    )


def resources(spec: ShortSandboxSpec, settings: Settings) -> Json:
    given = spec.resources
    limits = {
        "cpu": given.cpu,
        "memory": given.memory,
        "ephemeral-storage": given.ephemeral_storage,
    }
    requests = {
        "cpu": min(given.cpu, _MOST_CPU_RESERVED, key=parse_quantity),
        "memory": given.memory,
        "ephemeral-storage": _LEAST_DISK,
    }
    in_full = {name: limits[name] for name in settings.platform.lowered_limits}
    return {"limits": limits, "requests": requests | in_full}


def pull_secrets(spec: ShortSandboxSpec, settings: Settings) -> tuple[str, ...]:
    """Those for our images must not pull whatever else their registry holds."""
    ours = () if spec.image else settings.image_pull_secrets
    return ours + settings.short_form_pull_secrets


def _pod(spec: ShortSandboxSpec, settings: Settings) -> Json:
    fields = () if settings.platform.openshift else ("runAsUser", "runAsGroup", "fsGroup")
    identity = dict.fromkeys(fields, RUNTIME_USER)
    pod: Json = {
        "containers": [_container(spec, settings)],
        "restartPolicy": "OnFailure",
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": {**identity, "fsGroupChangePolicy": "OnRootMismatch"},
    }
    pod |= pull_secret_field(pull_secrets(spec, settings))
    if spec.storage is None:
        pod["volumes"] = [{"name": _VOLUME, "emptyDir": {}}]
    if runtime_class := settings.runtime_class(spec.runtime):
        pod["runtimeClassName"] = runtime_class
    return pod


def _container(spec: ShortSandboxSpec, settings: Settings) -> Json:
    variables = {"SANDBOX_EXEC_TIMEOUT_SECONDS": str(_COMMAND_SECONDS)}
    variables |= {variable.name: literal(variable.value) for variable in spec.env}
    if spec.services:
        variables[SERVICES_VARIABLE] = literal(msgspec.json.encode(spec.services).decode())
    container: Json = {
        "name": "sandbox",
        "image": spec.image or settings.runtime_image,
        "env": [{"name": name, "value": value} for name, value in variables.items()],
        "resources": resources(spec, settings),
        "volumeMounts": [{"name": _VOLUME, "mountPath": WORKSPACE}],
    }
    if spec.runtime == "wasm":
        container["command"] = _wasm_command(spec)
    if spec.command:
        container["args"] = [literal(argument) for argument in spec.command]
    has_sandboxd = spec.runtime == "wasm" or spec.inject_runtime or not spec.image
    if port := spec.ready_port or (has_sandboxd and SANDBOXD_LAST_PORT):
        container["startupProbe"] = {"tcpSocket": {"port": port}, **STARTUP_PROBE}
    return container


def _wasm_command(spec: ShortSandboxSpec) -> list[str]:
    limit = int(parse_quantity(spec.resources.memory))
    memory = max(limit - _WASM_OVERHEAD_BYTES, limit // 4)
    return [SANDBOXD, "--runtime=wasm", f"--root-dir={WORKSPACE}", f"--wasm-memory-bytes={memory}"]


def _volumes(spec: ShortSandboxSpec) -> tuple[VolumeClaimTemplate, ...]:
    if spec.storage is None:
        return ()
    claim: Json = {
        "accessModes": ["ReadWriteOnce"],
        "resources": {"requests": {"storage": spec.storage.size}},
    }
    if spec.storage.storage_class_name:
        claim["storageClassName"] = spec.storage.storage_class_name
    return (VolumeClaimTemplate(metadata=VolumeMetadata(name=_VOLUME), spec=claim),)
