"""A pod under a SandboxPolicy is created behind a scheduling gate. This sets it, and lifts it."""

import asyncio
from dataclasses import dataclass
from datetime import datetime, timedelta

from api import (
    Conflict,
    Key,
    NetworkPolicy,
    Pod,
    Sandbox,
    SandboxPolicy,
    SandboxWarmPool,
    unpack,
)
from api.core import WholePod
from api.mergepatch import changes, merge, pruned
from api.model import Json
from api.sandboxes import names
from api.sandboxes.images import NO_LANDLOCK, SANDBOXD
from api.sandboxes.policy import (
    DETECTION_UNAVAILABLE,
    LANDLOCK_UNAVAILABLE,
    POLICY_VIOLATED,
    SANDBOXD_MISSING,
    policy_named_by,
)
from api.selectors import label_value_fault
from api.supervision import NO_DETECTION
from controller import Context, WaitingError
from controller.networkrules.dns import use_sandbox_dns
from controller.networkrules.network_policy import network_policy_in_force
from controller.podsecurity.claim_variables import keep_from_sandboxd
from controller.podsecurity.hardening import harden
from controller.podsecurity.pod_names import pod_name_for
from controller.podsecurity.runtime import add_runtime, start_injected_runtime
from controller.podsecurity.sandbox_policy import (
    PENDING,
    fingerprint,
    fixed_rules_of,
    is_under_policy,
    policy_of,
    require_policy,
    verified_rules,
)
from controller.podsecurity.supervision import supervision_of
from controller.podsecurity.violations import alterations, refusals, violations
from controller.sandbox.desired import new_pod, pod_spec
from controller.sandbox.exposure import conflict_with, conflicts_of, require_unexposed
from controller.settings import Settings
from controller.templates.isolation import comes_from_template, has_our_network_rules

_WAITING = "DependenciesNotReady"

_GATE = {"name": names.POLICY}


@dataclass
class _Bypassed:
    """A Sandbox's state. Or a webhook that strips gates would have us make pods without pause."""

    reason: str
    message: str
    retry_at: datetime


class SchedulingGate:
    """Holds a pod until, as admitted, it meets its policy and has its NetworkPolicy."""

    def __init__(self, settings: Settings) -> None:
        self._settings, self.runtime_image = settings, settings.runtime_image

    def pod_name(self, sandbox: Sandbox) -> str:
        return pod_name_for(sandbox, self._settings)

    def plan(self, sandbox: Sandbox, ctx: Context) -> tuple[Pod, Json]:
        """The pod to create, and its spec. Raises WaitingError if there must be none."""
        pod_name = self.pod_name(sandbox)
        pod = new_pod(sandbox, pod_name, in_mesh=not has_our_network_rules(sandbox, ctx.cache))
        if (name := policy_named_by(sandbox)) is None:
            require_unexposed(sandbox, pod.labels, ctx.cache, self._settings)
            return pod, self._wanted_spec(sandbox, None)
        if (earlier := ctx.cache.state.find(sandbox, _Bypassed)) and ctx.now < earlier.retry_at:
            raise WaitingError(earlier.reason, earlier.message)
        ctx.cache.state.pop(sandbox, _Bypassed)
        policy = require_policy(ctx.cache, Key(sandbox.namespace, name))
        spec = self._wanted_spec(sandbox, policy)
        if faults := refusals(spec, pod.annotations, policy.spec):
            raise _violated("the pod template", policy, faults)
        marks = {names.SUPERVISED: "true"} if supervision_of(policy.spec) else {}
        metadata = pod.metadata.replace(
            labels={**pod.labels, **_labels(sandbox, name)},
            annotations={
                **pod.annotations,
                **marks,
                names.CONFINEMENT: PENDING + fingerprint(spec),
            },
        )
        require_unexposed(sandbox, metadata.labels, ctx.cache, self._settings)
        gates = [*(spec.get("schedulingGates") or ()), _GATE]
        return pod.replace(metadata=metadata), spec | {"schedulingGates": gates}

    async def review(self, sandbox: Sandbox, pod: Pod, ctx: Context) -> None:
        """Put the pod under the policy that its Sandbox names. Raises WaitingError until it is."""
        if (name := policy_named_by(sandbox)) is None:
            if _is_gated(pod) and _is_pending(pod):
                await _discard(pod, ctx)
        elif is_under_policy(pod, name):
            _raise_if_sandboxd_failed(sandbox, pod, ctx)
        else:
            try:
                policy = require_policy(ctx.cache, Key(sandbox.namespace, name))
                await self._put_under(sandbox, pod, policy, ctx)
            except WaitingError as fault:
                if _is_pending(pod) and not _is_gated(pod):
                    message = f"{fault}; something removed its scheduling gate"
                    retry_at = ctx.now + timedelta(seconds=fault.recheck_seconds)
                    ctx.state(sandbox, _Bypassed, fault.reason, message, retry_at)
                    await ctx.delete(pod)
                raise
        labels = ctx.latest(pod).labels
        if sandbox.controller_key(SandboxWarmPool):  # while it is not Ready, no claim takes it
            require_unexposed(sandbox, labels, ctx.cache, self._settings)
        elif found := conflicts_of(sandbox, labels, ctx.cache):  # one in use is left to run
            conflict = conflict_with(found)
            ctx.warn(sandbox, conflict.reason, str(conflict))

    async def _put_under(
        self, sandbox: Sandbox, pod: Pod, policy: SandboxPolicy, ctx: Context
    ) -> None:
        wanted, rules = self._wanted_spec(sandbox, policy), fixed_rules_of(policy.spec)
        built_for = pod.annotations[names.CONFINEMENT] if _is_pending(pod) else None
        if _is_gated(pod) and built_for not in (None, PENDING + fingerprint(wanted)):
            await _discard(pod, ctx)
        labels = changes(pod.labels, {**_labels(sandbox, policy.name), names.TEMPLATE_HASH: None})
        if verified_rules(pod):  # one of an earlier release still knows only the cluster's DNS
            labels.pop(names.DNS_RULES, None)
        relabelled = merge(pod.labels, labels)
        if _is_gated(pod):
            _require_gateway(policy)
            require_unexposed(sandbox, relabelled, ctx.cache, self._settings)
        elif verified_rules(pod) and (found := conflicts_of(sandbox, relabelled, ctx.cache)):
            raise conflict_with(found)  # it stays under the policy that it has
        # Both read from the API server, and a caller may be waiting.
        inspection = asyncio.create_task(_faults(pod, wanted, policy, ctx))
        try:
            await self._require_network_rules(policy, ctx)
            faults = await inspection
        finally:
            inspection.cancel()
        if faults and (_is_pending(pod) or _is_gated(pod)):
            raise _violated("the pod, as admitted,", policy, faults)
        # A pod that is running already gets the network rules, whatever else it lacks.
        metadata = {
            "labels": labels,
            "annotations": changes(pod.annotations, {names.CONFINEMENT: None if faults else rules}),
        }
        gates = [gate for gate in pod.spec.scheduling_gates if gate.name != names.POLICY]
        lifted = {"schedulingGates": gates} if _is_gated(pod) else {}
        await ctx.patch(pod, pruned({"metadata": metadata, "spec": lifted}))
        if faults:
            raise _violated(
                "the running pod", policy, [*faults, "suspend and resume to replace it"]
            )

    def _wanted_spec(self, sandbox: Sandbox, policy: SandboxPolicy | None) -> Json:
        spec = pod_spec(sandbox)
        start_injected_runtime(spec, sandbox)
        if policy:
            keep_from_sandboxd(spec, sandbox, policy.spec)
            harden(spec, policy.spec)
            use_sandbox_dns(spec, policy, self._settings)
        add_runtime(spec, sandbox, self._settings.runtime_image)
        return spec

    async def _require_network_rules(self, policy: SandboxPolicy, ctx: Context) -> None:
        if cached := network_policy_in_force(policy, ctx.cache, self._settings):
            await ctx.fetch(NetworkPolicy, cached.key)  # it may just have been deleted
        if not network_policy_in_force(policy, ctx.cache, self._settings):
            message = f'waiting for the NetworkPolicy of SandboxPolicy "{policy.name}"'
            raise WaitingError(_WAITING, message)


def _require_gateway(policy: SandboxPolicy) -> None:
    """Or the pod would hang on a ConfigMap that is missing, and not say why."""
    if policy.spec.egress and not policy.status.is_true("Gateway"):
        said = policy.status.condition("Gateway")
        cause = said.message if said else "it has not taken up this policy"
        raise WaitingError(_WAITING, f"waiting for the egress gateway: {cause}")


def _labels(sandbox: Sandbox, policy: str) -> dict[str, str]:
    # A claim chooses the name of a Sandbox that starts cold, and could pose as any peer.
    nameless = comes_from_template(sandbox) or label_value_fault(sandbox.name)
    peer = {} if nameless else {names.PEER_NAME: sandbox.name}
    return {names.POLICY: policy, names.DNS_RULES: "v2", **peer}


def _is_gated(pod: Pod) -> bool:
    return any(gate.name == names.POLICY for gate in pod.spec.scheduling_gates)


def _is_pending(pod: Pod) -> bool:
    return pod.annotations.get(names.CONFINEMENT, "").startswith(PENDING)


async def _discard(pod: Pod, ctx: Context) -> None:
    """It has never run, so nothing is lost."""
    await ctx.delete_if_unchanged(pod)
    raise WaitingError(_WAITING, "waiting for a pod that has the latest edit")


async def _faults(pod: Pod, wanted: Json, policy: SandboxPolicy, ctx: Context) -> list[str]:
    if verified_rules(pod) == fixed_rules_of(policy.spec):
        return []
    admitted = await ctx.fetch(WholePod, pod.key)
    if admitted is None or admitted.uid != pod.uid:
        raise Conflict(f"pod {pod.key} has been replaced", 409)
    spec = unpack(admitted.spec)
    return [*violations(spec, admitted.annotations, policy.spec), *alterations(spec, wanted)]


def _violated(subject: str, policy: SandboxPolicy, faults: list[str]) -> WaitingError:
    message = f'{subject} does not meet SandboxPolicy "{policy.name}": {"; ".join(faults)}'
    return WaitingError(POLICY_VIOLATED, message)


def _raise_if_sandboxd_failed(sandbox: Sandbox, pod: Pod, ctx: Context) -> None:
    if pod.ready or not pod.status.container_statuses:
        return
    policy = policy_of(pod, ctx.cache)
    rules = policy and policy.spec.filesystem
    [main, *_] = unpack(sandbox.spec.pod_template.spec)["containers"]
    for container in pod.status.container_statuses:
        ended = container.state.terminated or container.last_state.terminated
        if ended is None or container.name != main["name"]:
            continue
        if ended.reason == "StartError" and SANDBOXD in ended.message:  # the runtime's own words
            raise WaitingError(SANDBOXD_MISSING, f"the image has no {SANDBOXD}")
        if ended.message.startswith(NO_DETECTION) and names.SUPERVISED in pod.annotations:
            cause = ended.message.removeprefix(NO_DETECTION).partition("\n")[0]
            raise WaitingError(DETECTION_UNAVAILABLE, f"programs cannot be recorded: {cause}")
        if rules and not rules.best_effort and ended.message.startswith(NO_LANDLOCK):
            cause = ended.message.removeprefix(NO_LANDLOCK).partition("\n")[0]
            raise WaitingError(
                LANDLOCK_UNAVAILABLE, f"the filesystem rules cannot be enforced: {cause}"
            )
