"""Move a bound claim to its template's current version. Its Sandbox keeps its name and volumes."""

from api import Pod, Sandbox, SandboxClaim, SandboxTemplate, unpack
from api.core import WholePod
from api.mergepatch import changes, diff, pruned
from api.model import Json
from api.sandboxes import names
from api.sandboxes.policy import policy_named_by
from api.sandboxes.workspace import workspace_of, workspace_outlives_pod, workspace_volume
from controller import Context, WaitingError
from controller.claim.desired import cold_sandbox
from controller.claim.policy_selection import check_variables, policy_for
from controller.podsecurity.claim_variables import CLAIM_VARIABLES
from controller.podsecurity.runtime import injection_of
from controller.settings import Settings
from controller.templates.staleness import same_pod_spec

_FROM_THE_TEMPLATE = (names.INJECT_RUNTIME, names.NETWORK_POLICY, CLAIM_VARIABLES)


def is_behind(sandbox: Sandbox, wanted: Sandbox) -> bool:
    """`wanted` is the Sandbox that its claim would get today."""
    return not (
        same_pod_spec(sandbox.spec, wanted.spec)
        and injection_of(sandbox) == injection_of(wanted)
        and policy_named_by(sandbox) == policy_named_by(wanted)
    )


def why_not_upgradable(sandbox: Sandbox, wanted: Sandbox, pod_spec: Json | None) -> str:
    """`pod_spec` is that of its pod, if it has one."""
    if not workspace_outlives_pod(sandbox, pod_spec):
        return f"no volume holds {workspace_of(sandbox)}, so its files would be lost"
    had = {each.metadata.name for each in sandbox.spec.volume_claim_templates}
    for name in (each.metadata.name for each in wanted.spec.volume_claim_templates):
        if name not in had:
            return f'the template has gained the volume "{name}", which a Sandbox cannot'
    old, new = (
        volume and volume.metadata.name for volume in map(workspace_volume, (sandbox, wanted))
    )
    if old != new or not workspace_outlives_pod(wanted):
        return "the template now has its workspace on another volume, or on none"
    return ""


async def upgrade_if_requested(
    claim: SandboxClaim,
    sandbox: Sandbox,
    template: SandboxTemplate | None,
    settings: Settings,
    ctx: Context,
) -> None:
    """The request is then removed, so that a later edit of the template replaces no pod unasked."""
    if names.REQUESTED_UPGRADE not in claim.annotations:
        return
    template = template and await ctx.fetch(SandboxTemplate, template.key)
    try:
        why = (
            await _upgrade(claim, sandbox, template, settings, ctx)
            if template
            else "its template has gone"
        )
    except WaitingError as error:
        why = str(error)
    if why:
        ctx.warn(claim, "UpgradeRefused", why)
    answer = {names.REQUESTED_UPGRADE: None, names.UPGRADE_REFUSED: why or None}
    await ctx.patch(claim, {"metadata": {"annotations": answer}})


async def _upgrade(
    claim: SandboxClaim,
    sandbox: Sandbox,
    template: SandboxTemplate,
    settings: Settings,
    ctx: Context,
) -> str:
    check_variables(claim, template, policy_for(claim, template, ctx.cache))
    if not is_behind(sandbox, wanted := cold_sandbox(claim, template, settings)):
        return ""
    pod = next(iter(ctx.cache.owned_by(sandbox, Pod)), None)
    whole = await ctx.fetch(WholePod, pod.key) if pod else None
    if why := why_not_upgradable(sandbox, wanted, unpack(whole.spec) if whole else None):
        return why
    annotations = {name: wanted.annotations.get(name) for name in _FROM_THE_TEMPLATE}
    metadata = {
        "labels": changes(sandbox.labels, {names.POLICY: wanted.labels.get(names.POLICY)}),
        "annotations": changes(
            sandbox.annotations, annotations | {names.OUTDATED_POD: pod.uid if pod else None}
        ),
    }
    pod_spec = diff(unpack(sandbox.spec.pod_template.spec), unpack(wanted.spec.pod_template.spec))
    edit = {"spec": {"podTemplate": {"spec": pod_spec}}} if pod_spec else {}
    await ctx.patch(sandbox, pruned({"metadata": metadata}) | edit)
    ctx.event(claim, "Upgraded", f'Moved to the current version of template "{template.name}"')
    return ""
