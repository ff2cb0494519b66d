"""What would leave a Sandbox's pod more open than its author asked. No I/O."""

from collections.abc import Mapping

from api import Sandbox, unpack
from api.sandboxes.policy import (
    NETWORK_POLICY_CONFLICT,
    NETWORK_POLICY_NOT_ENFORCED,
    policy_named_by,
)
from controller import Cache, WaitingError
from controller.networkrules.conflicts import conflicts
from controller.podsecurity.sandbox_policy import policy_of
from controller.podsecurity.violations import uses_of_archive_secret
from controller.settings import Settings
from controller.templates.isolation import needs_network_policy

_MOST_NAMED = 5


def require_unexposed(
    sandbox: Sandbox, labels: Mapping[str, str], cache: Cache, settings: Settings
) -> None:
    """For a pod with these labels that nobody uses yet. Raises WaitingError."""
    isolated = needs_network_policy(sandbox, cache)
    if policy_named_by(sandbox) is None:  # a SandboxPolicy refuses these, and much more
        spec = unpack(sandbox.spec.pod_template.spec)
        faults = [*uses_of_archive_secret(spec)]
        if isolated and spec.get("hostNetwork"):
            faults.append(
                "NetworkPolicy does not apply with hostNetwork; remove that, or set the"
                " template's networkPolicyManagement to Unmanaged"
            )
        if faults:
            raise WaitingError("InvalidConfiguration", "; ".join(faults))
    if isolated and (cause := settings.why_unenforced()):
        raise WaitingError(
            NETWORK_POLICY_NOT_ENFORCED,
            f"{cause}. Use a network plugin that enforces NetworkPolicy, or give the controller"
            " --allow-unenforced-network-policy to run sandboxes with no isolation",
        )
    if found := conflicts_of(sandbox, labels, cache):
        raise conflict_with(found)


def conflicts_of(sandbox: Sandbox, labels: Mapping[str, str], cache: Cache) -> list[str]:
    policy = policy_of(sandbox, cache)
    return conflicts(policy, labels, cache) if policy else []


def conflict_with(network_policies: list[str]) -> WaitingError:
    named = ", ".join(f'"{name}"' for name in network_policies[:_MOST_NAMED])
    return WaitingError(
        NETWORK_POLICY_CONFLICT,
        f"NetworkPolicy {named} also selects the pod, and adds to what its SandboxPolicy allows;"
        " narrow its podSelector, or list it in acceptNetworkPolicies: of the SandboxPolicy, or"
        " under spec.policy in a short form",
    )
