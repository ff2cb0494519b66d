"""Keep a RoleBinding for the egress gateway beside each SandboxPolicy that has credentials.

The gateway parses hostile traffic, so it may not grant itself this. Our own right to do so comes
with the gateway's install, perhaps after we start, so bindings are read live and not cached.
"""

from api import Forbidden, Key, NamespaceTerminating, Resource, SandboxPolicy
from api.sandboxes.egress import GATEWAY, SECRET_READER_ROLE
from controller import Context, Controller, RequeueAfter, child_of
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings

_RBAC = "rbac.authorization.k8s.io"
_RECHECK_SECONDS = 300  # nothing tells us that a binding was deleted


class RoleBinding(Resource, group=_RBAC, version="v1"):
    pass


def secret_access_controller(settings: Settings) -> Controller[SandboxPolicy]:
    gateway = {"kind": "ServiceAccount", "name": GATEWAY, "namespace": settings.router_namespace}
    grant = {
        "roleRef": {"apiGroup": _RBAC, "kind": "ClusterRole", "name": SECRET_READER_ROLE},
        "subjects": [gateway],
    }

    async def reconcile(policy: SandboxPolicy, ctx: Context) -> RequeueAfter | None:
        wanted = policy.spec.egress and policy.spec.egress.credentials
        if not wanted and policy.metadata.generation == 1:  # so it has never had a binding
            return None
        key = Key(policy.namespace, f"{GATEWAY}-{policy.uid}")
        try:
            binding = await ctx.client.find(RoleBinding, key)
            if wanted and not binding:
                binding = RoleBinding(metadata=child_of(policy, key.name))
                await ctx.client.create(binding, extra=grant)
            elif binding and not wanted:
                await ctx.client.delete(binding)
        except NamespaceTerminating:
            raise
        except Forbidden as error:
            # There is no gateway, or it has a Role already. If it lacks one, its condition says so.
            ctx.log.debug("leaving the gateway's access as it is", cause=error.message)
        return RequeueAfter(_RECHECK_SECONDS) if wanted else None

    return Controller(
        SandboxPolicy,
        reconcile,
        name="secretaccess",
        workers=2,
        longest_backoff=LONGEST_BACKOFF_SECONDS,
    )
