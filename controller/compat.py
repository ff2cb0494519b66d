"""What a takeover from kubernetes-sigs/agent-sandbox needs: its controller's leftovers.

Nothing that this controller creates needs any of it. The flags that only the original has are in
the flag table, which ignores them.
"""

from datetime import timedelta

from api import Key, NetworkPolicy, Pod, Sandbox, SandboxClaim, SandboxTemplate, unpack
from api.model import Json
from api.sandboxes import names
from api.sandboxes.sandbox import tracked_key
from controller import Cache, Context
from controller.settings import Settings
from controller.templates.desired import is_managed, with_secure_defaults
from controller.templates.isolation import is_in_force

# A claim's Sandbox was once named in a label.
OBSOLETE_CLAIM_LABELS = {names.SANDBOX_NAME: None}

_RECHECK = timedelta(seconds=2)
_ORIGINAL_DNS_SERVERS = ("8.8.8.8", "1.1.1.1")


def launch_type_of(sandbox: Sandbox, claim: SandboxClaim) -> str:
    """One that was bound before the label existed shows it by its name."""
    by_name = "cold" if sandbox.name == claim.name else "warm"
    return sandbox.labels.get(names.LAUNCH_TYPE) or by_name


def inherited_pod_specs(member: Sandbox, template: SandboxTemplate) -> list[Json]:
    """Other pod specs that are current for a pool member of the original's: either DNS setting."""
    if names.NETWORK_POLICY in member.annotations:  # we made it
        return []
    written = unpack(template.spec.pod_template.spec)
    variants = [with_secure_defaults(written, ())]
    if not written.get("dnsPolicy"):
        written.pop("dnsConfig", None)
        variants.append(with_secure_defaults(written, _ORIGINAL_DNS_SERVERS))
    return variants


async def delete_claim_network_policy(
    claim: SandboxClaim,
    sandbox: Sandbox,
    template: SandboxTemplate,
    settings: Settings,
    ctx: Context,
) -> None:
    """Early releases gave each claim a NetworkPolicy. It can go once the template's applies."""
    policy = ctx.cache.get(NetworkPolicy, Key(claim.namespace, f"{claim.name}-network-policy"))
    if policy is None or not (policy.controlled_by(claim) and is_managed(template)):
        return
    labels = {pod.labels.get(names.TEMPLATE_HASH) for pod in ctx.cache.owned_by(sandbox, Pod)}
    if labels <= {names.name_hash(template.name)} and is_in_force(template, ctx.cache, settings):
        await ctx.delete(policy)
    else:
        ctx.wake_at(ctx.now + _RECHECK)


# Early releases pooled bare pods, so a Sandbox's pod may have another name. An annotation gives it.


def annotated_pod(sandbox: Sandbox, cache: Cache) -> Pod | None:
    """The pod that the annotation names, if it still waits to be adopted."""
    pod = cache.get(Pod, tracked_key(sandbox))
    return pod if pod and pod.controller_ref is None and not sandbox.suspended else None


def sandboxes_naming(pod: Pod, cache: Cache) -> list[Key]:
    return [sandbox.key for sandbox in cache.lookup(Sandbox, _by_other_pod_name, pod.key)]


def _by_other_pod_name(sandbox: Sandbox) -> list[Key]:
    return [key] if (key := tracked_key(sandbox)) != sandbox.key else []
