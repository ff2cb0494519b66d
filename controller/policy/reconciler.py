"""Keep a SandboxPolicy's NetworkPolicy as it says."""

from collections.abc import Iterable

from api import (
    AlreadyExists,
    Condition,
    Forbidden,
    Invalid,
    Key,
    NamespaceTerminating,
    NetworkPolicy,
    SandboxPolicy,
    unpack,
)
from api.mergepatch import diff
from api.sandboxes import names
from controller.confinement.network import (
    carried_by,
    carrier_in_force,
    carriers_of,
    is_blocked,
    network_spec,
    new_carrier,
)
from controller.runtime.cache import Cache
from controller.runtime.context import Context
from controller.runtime.controller import Controller, Watch
from controller.runtime.errors import RetryError
from controller.runtime.finalizers import add_finalizer
from controller.runtime.permissions import Permission
from controller.settings import LONGEST_BACKOFF_SECONDS, Settings


class PolicyReconciler:
    def __init__(self, settings: Settings) -> None:
        self._settings = settings

    def controller(self) -> Controller[SandboxPolicy]:
        return Controller(
            SandboxPolicy,
            self.reconcile,
            watches=[Watch(NetworkPolicy, _its_policy)],
            permissions=[Permission(NetworkPolicy, "create", "patch")],
            longest_backoff=LONGEST_BACKOFF_SECONDS,
        )

    async def reconcile(self, policy: SandboxPolicy, ctx: Context) -> None:
        try:
            await self._sync(policy, ctx)
        except RetryError as error:
            await ctx.set_condition(policy, Condition.false("Ready", error.reason, str(error)))
            raise
        await ctx.set_condition(policy, self._ready(policy, ctx.cache))

    async def _sync(self, policy: SandboxPolicy, ctx: Context) -> None:
        spec, carriers = network_spec(policy, self._settings), carriers_of(policy.key, ctx.cache)
        try:
            if not carriers:
                await _create(new_carrier(policy.key, spec), ctx)
            for carrier in carriers:  # a terminating one is enforced too
                await add_finalizer(carrier, names.POLICY_FINALIZER, ctx)
                await ctx.patch(carrier, diff({"spec": unpack(carrier.spec)}, {"spec": spec}))
        except NamespaceTerminating:
            raise
        except (Forbidden, Invalid) as error:
            message = f"its NetworkPolicy was refused: {error.message}"
            raise RetryError("NetworkPolicyRefused", message) from None

    def _ready(self, policy: SandboxPolicy, cache: Cache) -> Condition:
        carrier = carrier_in_force(policy, cache, self._settings)
        if carrier is None:
            return Condition.false("Ready", "Replacing", "its NetworkPolicy is being replaced")
        message = f'NetworkPolicy "{carrier.name}" has its network rules'
        peers = (*policy.spec.allow_to, *policy.spec.allow_from)
        if blocked := [p.cidr for p in peers if is_blocked(p, self._settings)]:
            note = f"{message}, without {', '.join(blocked)}, which the operator has closed"
            return Condition.true("Ready", "RangesLeftClosed", note)
        return Condition.true("Ready", "InForce", message)


async def _create(carrier: NetworkPolicy, ctx: Context) -> None:
    try:
        await ctx.create(carrier)
    except AlreadyExists:
        holder = ctx.cache.get(NetworkPolicy, carrier.key)
        if holder is None or carried_by(holder):
            raise
        message = f'NetworkPolicy "{carrier.name}" is someone else\'s; delete or rename it'
        raise RetryError("NameTaken", message) from None


def _its_policy(carrier: NetworkPolicy, cache: Cache) -> Iterable[Key]:
    return filter(None, [carried_by(carrier)])
