"""Add a claim's environment variables and volumes to a template's. No I/O."""

from collections.abc import Sequence

from api import EnvVar, SandboxClaim, VolumeClaimTemplate
from api.model import Json
from api.sandboxes import names
from api.sandboxes.command_env import command_env_of
from api.sandboxes.template import InjectionPolicy
from controller import WaitingError
from controller.podsecurity.claim_variables import annotation_for

_ENV_REJECTED = "EnvVarsInjectionRejected"
_VOLUMES_REJECTED = "VolumeClaimTemplatesError"


def command_env_annotation(claim: SandboxClaim) -> dict[str, str]:
    """No template can forbid these: whoever runs a command can give it any variable."""
    try:
        text = command_env_of(claim)
    except ValueError as error:
        raise WaitingError(_ENV_REJECTED, str(error)) from None
    return {names.COMMAND_ENV: text} if text else {}


def inject_env(
    pod_spec: Json, variables: Sequence[EnvVar], policy: InjectionPolicy
) -> dict[str, str]:
    """Changes `pod_spec` in place. Returns the annotations that its Sandbox must have."""
    if variables and policy == "Disallowed":
        raise WaitingError(
            _ENV_REJECTED,
            "environment variable injection rejected: environment variable injection is not"
            " allowed by the template policy",
        )
    replaced: dict[str, Json | None] = {}
    for variable in sorted(variables, key=lambda v: not v.container_name):
        container = _target(pod_spec, variable)
        earlier = _set_variable(container, variable, may_override=policy == "Overrides")
        if container is pod_spec["containers"][0]:
            replaced.setdefault(variable.name, earlier)
    return annotation_for(replaced)


def _target(pod_spec: Json, variable: EnvVar) -> Json:
    containers: list[Json] = [*pod_spec["containers"], *(pod_spec.get("initContainers") or ())]
    for container in containers:
        if variable.container_name in ("", container["name"]):
            return container
    raise WaitingError(
        _ENV_REJECTED,
        f'target container "{variable.container_name}" not found in template for environment'
        f' variable "{variable.name}"',
    )


def _set_variable(container: Json, variable: EnvVar, may_override: bool) -> Json | None:
    """Returns the entry that it replaced."""
    if container.get("envFrom") and not may_override:
        raise WaitingError(
            _ENV_REJECTED,
            f'environment variable injection rejected: container "{container["name"]}" uses EnvFrom'
            " sources; Allowed policy cannot safely prevent overriding EnvFrom-provided variables",
        )
    entries = {entry["name"]: entry for entry in container.get("env") or ()}
    if variable.name in entries and not may_override:
        raise WaitingError(
            _ENV_REJECTED,
            "environment variable override is not allowed by the template policy for variable"
            f' "{variable.name}"',
        )
    entry = {"name": variable.name, "value": variable.value}
    container["env"] = list((entries | {variable.name: entry}).values())
    return entries.get(variable.name)


def merge_volumes(
    template: Sequence[VolumeClaimTemplate],
    requested: Sequence[VolumeClaimTemplate],
    policy: InjectionPolicy,
) -> tuple[VolumeClaimTemplate, ...]:
    failed = "failed to merge volume claim templates: "
    own = _by_name(
        template, f"{failed}template" if requested else "invalid volume claim templates in template"
    )
    added = _by_name(requested, f"{failed}claim")
    if added and policy == "Disallowed":
        raise WaitingError(
            _VOLUMES_REJECTED, f"{failed}volume claim templates are disallowed by the template"
        )
    for name in added:
        if name in own and policy != "Overrides":
            raise WaitingError(
                _VOLUMES_REJECTED,
                f"{failed}overriding volume claim templates is forbidden by the template: cannot"
                f' override template volume "{name}"',
            )
    return tuple((own | added).values())


def _by_name(volumes: Sequence[VolumeClaimTemplate], source: str) -> dict[str, VolumeClaimTemplate]:
    named: dict[str, VolumeClaimTemplate] = {}
    for index, volume in enumerate(volumes):
        name = volume.metadata.name
        if not name or name in named:
            fault = f'duplicate name "{name}"' if name else f"name at index {index} is empty"
            raise WaitingError(
                _VOLUMES_REJECTED, f"{source}: invalid volume claim templates: {fault}"
            )
        named[name] = volume
    return named
