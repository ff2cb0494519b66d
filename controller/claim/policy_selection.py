"""The SandboxPolicy that a claim's sandbox runs under: its template's, or one that it allows."""

from api import Key, Pod, Sandbox, SandboxClaim, SandboxPolicy, SandboxTemplate, unpack
from api.sandboxes import names
from api.sandboxes.policy import policy_named_by
from controller import Cache, WaitingError
from controller.podsecurity.sandbox_policy import fixed_rules_of, require_policy, verified_rules
from controller.podsecurity.supervision import relies_on_sandboxd


def policy_for(
    claim: SandboxClaim, template: SandboxTemplate | None, cache: Cache
) -> SandboxPolicy | None:
    """Raises WaitingError unless the claim may have it, and it exists."""
    if (name := policy_named_by(claim)) is None:
        name = policy_named_by(template) if template else None
    elif name not in (allowed := _allowed_by(template)):
        choices = f"allows only {', '.join(allowed)}" if allowed else "allows no choice"
        raise WaitingError(
            "InvalidMetadata", f'{names.POLICY} is "{name}", but the claim\'s template {choices}'
        )
    return None if name is None else require_policy(cache, Key(claim.namespace, name))


def check_variables(
    claim: SandboxClaim, template: SandboxTemplate, policy: SandboxPolicy | None
) -> None:
    """sandboxd's rules bind only the first container, and a variable can run code in another."""
    if not (policy and relies_on_sandboxd(policy.spec)):
        return
    first = unpack(template.spec.pod_template.spec)["containers"][0]["name"]
    for variable in claim.spec.env:
        if variable.container_name not in ("", first):
            raise WaitingError(
                "EnvVarsInjectionRejected",
                f'"{variable.name}" is for container "{variable.container_name}", but under'
                f' this policy a claim may set variables only in "{first}"',
            )


def can_serve(member: Sandbox, policy: SandboxPolicy | None, cache: Cache) -> bool:
    """Network rules can change on a warm pod. The others must be the ones that it started with."""
    if policy is None:
        return policy_named_by(member) is None
    pods = cache.owned_by(member, Pod)
    return [verified_rules(pod) for pod in pods] == [fixed_rules_of(policy.spec)]


def changed_policy(
    claim: SandboxClaim, sandbox: Sandbox, template: SandboxTemplate | None, cache: Cache
) -> str | None:
    """For a bound claim. Raises WaitingError unless its pod can meet the new one in full."""
    if policy_named_by(claim) in (None, policy_named_by(sandbox)):
        return None
    policy = policy_for(claim, template, cache)
    assert policy is not None
    if not can_serve(sandbox, policy, cache):
        raise WaitingError(
            "InvalidMetadata",
            f'a bound claim cannot move to SandboxPolicy "{policy.name}": that needs a running pod'
            " with the same process, filesystem and detection rules,"
            " and the same credentials' variables. Both or neither must name programs",
        )
    return policy.name


def _allowed_by(template: SandboxTemplate | None) -> list[str]:
    if template is None:
        return []
    listed = template.annotations.get(names.ALLOWED_POLICIES, "").replace(",", " ").split()
    return [*filter(None, [policy_named_by(template)]), *listed]
