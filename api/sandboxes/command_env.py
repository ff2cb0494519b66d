"""A claim's variables, if they are only for its commands. The router sends them with each one."""

from collections.abc import Mapping, Sequence

import msgspec

from api.sandboxd import MOST_COMMAND_ENV_BYTES
from api.sandboxes.claim import EnvVar, SandboxClaim
from api.sandboxes.names import COLD_START, ENV_FOR_COMMANDS
from api.sandboxes.policy import marked_with


def is_env_for_commands(claim: SandboxClaim) -> bool:
    return (marked_with(claim, ENV_FOR_COMMANDS) or "").strip().lower() == "true"


def pod_env_of(claim: SandboxClaim) -> Sequence[EnvVar]:
    """Those that a container must start with."""
    return () if claim.spec.env and is_env_for_commands(claim) else claim.spec.env


def must_start_cold(claim: SandboxClaim) -> bool:
    asked = COLD_START in claim.annotations
    return bool(asked or pod_env_of(claim) or claim.spec.volume_claim_templates)


def command_env_of(claim: SandboxClaim) -> str:
    """As JSON; empty if it has none. Raises ValueError."""
    if not (claim.spec.env and is_env_for_commands(claim)):
        return ""
    for variable in claim.spec.env:
        if variable.container_name:
            raise ValueError(f'"{variable.name}" is for commands, so it can name no container')
    return encode_command_env({each.name: each.value for each in claim.spec.env})


def encode_command_env(variables: Mapping[str, str]) -> str:
    """Raises ValueError."""
    for name, value in variables.items():
        if not name or "=" in name or "\0" in name + value:
            raise ValueError(f"the variable {name[:70]!r} needs a name with no =, and has no NUL")
    encoded = msgspec.json.encode(variables)
    if len(encoded) > MOST_COMMAND_ENV_BYTES:
        most = MOST_COMMAND_ENV_BYTES >> 10
        raise ValueError(f"variables for commands have {most} KiB at most; put the rest in a file")
    return encoded.decode()
