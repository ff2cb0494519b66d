"""The objects that stand for a sandbox: what a person created, and what an archive stores."""

from api import Key, Resource, Sandbox, SandboxClaim, SandboxPolicy, SandboxTemplate, ShortSandbox
from api.model import Json
from api.sandboxes import names
from api.sandboxes.policy import policy_named_by
from api.sandboxes.short_form import short_form_of
from controller import Context

_OF_THIS_LIFE = {
    "kubectl.kubernetes.io/last-applied-configuration",
    "sandbox.k8s.io/touched-at-version",
    names.ARCHIVE_REQUESTED,
    names.CLAIM_UID,
    names.CLIENT_REQUESTED_AT,
    names.FIRST_OBSERVED_AT,
    names.FIRST_READY_AT,
    names.HIBERNATION,
    names.POD_NAME,
    names.SANDBOX_NAME,
    names.TRACE_CONTEXT,
    names.WEBHOOK_OBSERVED_AT,
}


async def in_charge_of(sandbox: Sandbox, ctx: Context) -> Resource:
    """Its claim or short form, which would replace it if it went alone; or else itself."""
    if key := sandbox.controller_key(SandboxClaim):
        claim = await ctx.fetch(SandboxClaim, key) if ctx.cache.tracked(SandboxClaim) else None
        if claim and sandbox.controlled_by(claim) and claim.sandbox_key == sandbox.key:
            return claim
    elif key := short_form_of(sandbox):
        short = await ctx.fetch(ShortSandbox, key)
        if short and short.sandbox_key == sandbox.key:
            return short
    return sandbox


async def objects_of(sandbox: Sandbox, ctx: Context) -> list[Json]:
    """Those that it needs come first. Secrets are never among them."""
    owner, cache = await in_charge_of(sandbox, ctx), ctx.cache
    found: list[Resource | None] = []
    if policy_name := policy_named_by(sandbox):
        policy = cache.get(SandboxPolicy, Key(sandbox.namespace, policy_name))
        found.append(policy if policy and not policy.controlled_by(owner) else None)
    if isinstance(owner, SandboxClaim) and sandbox.template_name:
        found.append(cache.get(SandboxTemplate, Key(sandbox.namespace, sandbox.template_name)))
    found += [owner, sandbox] if isinstance(owner, SandboxClaim) else [owner]
    return [_portable(obj) for obj in found if obj]


def _portable(obj: Resource) -> Json:
    manifest = obj.manifest()
    manifest.pop("status", None)
    manifest["metadata"] = {"name": obj.name} | {
        field: {key: value for key, value in entries.items() if key not in _OF_THIS_LIFE}
        for field, entries in (("labels", obj.labels), ("annotations", obj.annotations))
    }
    return manifest
