"""The SandboxPolicy that a claim's sandbox runs under: its template's, or one that it allows."""

from api import Condition, Key, Pod, Sandbox, SandboxClaim, SandboxPolicy, SandboxTemplate
from api.sandboxes import names
from api.sandboxes.policy import POLICY_NOT_FOUND, policy_named_by
from controller.claim.rejection import Rejection
from controller.confinement.binding import (
    awaits_binding,
    fixed_rules_of,
    live_policy,
    verified_rules,
    why_missing,
)
from controller.flag_syntax import items
from controller.runtime.cache import Cache

# These make a program load code, or change its settings, before sandboxd has confined itself.
_LOADER_PREFIXES = ("LD_", "GCONV_", "GLIBC_", "LOCPATH", "OPENSSL_", "SANDBOX_", "SSLKEYLOG")


def policy_for(
    claim: SandboxClaim, template: SandboxTemplate | None, cache: Cache
) -> SandboxPolicy | None:
    """Raises Rejection unless the claim may have it, and it exists."""
    if (name := policy_named_by(claim)) is None:
        name = policy_named_by(template) if template else None
    elif name not in (allowed := _allowed_by(template)):
        choices = f"allows only {', '.join(allowed)}" if allowed else "allows no choice"
        raise Rejection(
            "InvalidMetadata", f'{names.POLICY} is "{name}", but the claim\'s template {choices}'
        )
    if name is None:
        return None
    if (policy := live_policy(cache, Key(claim.namespace, name))) is None:
        raise Rejection(POLICY_NOT_FOUND, why_missing(cache, name))
    return policy


def check_variables(claim: SandboxClaim, policy: SandboxPolicy | None) -> None:
    for variable in claim.spec.env if policy and policy.spec.filesystem else ():
        if variable.name.startswith(_LOADER_PREFIXES):
            raise Rejection(
                "EnvVarsInjectionRejected",
                f'"{variable.name}" could undo the filesystem rules of the sandbox\'s policy',
            )


def can_serve(member: Sandbox, policy: SandboxPolicy | None, cache: Cache) -> bool:
    """Network rules can change on a warm pod. The others must be the ones that it started with."""
    if policy is None:
        return policy_named_by(member) is None
    pods = cache.owned_by(member, Pod)
    return [verified_rules(pod) for pod in pods] == [fixed_rules_of(policy.spec)]


def awaited_binding(sandbox: Sandbox, cache: Cache) -> Condition | None:
    """A Sandbox's own Ready may predate the claim's choice, so the pod is asked."""
    if not awaits_binding(sandbox, cache):
        return None
    message = f'SandboxPolicy "{policy_named_by(sandbox)}" is being applied'
    return Condition.false("Ready", "SandboxNotReady", message)


def _allowed_by(template: SandboxTemplate | None) -> list[str]:
    if template is None:
        return []
    listed = items(template.annotations.get(names.ALLOWED_POLICIES, ""))
    return [*filter(None, [policy_named_by(template)]), *listed]
