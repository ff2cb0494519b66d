"""Follow claim, pool, template, Sandbox and Pod, and say what is wrong and what to do."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field

from api import (
    Client,
    Egress,
    Event,
    Forbidden,
    Key,
    NetworkPolicy,
    NotFound,
    NotServed,
    Pod,
    Resource,
    Sandbox,
    SandboxClaim,
    SandboxPolicy,
    SandboxSnapshot,
    SandboxTemplate,
    SandboxWarmPool,
    Secret,
    ShortSandbox,
    unpack,
)
from api.resource import R
from api.sandboxes import names
from api.sandboxes.hibernation import ARCHIVED, IDLE, RESTORING, readable_record_of
from api.sandboxes.policy import POLICY_FAULTS, POLICY_NOT_FOUND, POLICY_VIOLATED, policy_named_by
from api.sandboxes.pool_options import fault_in
from api.sandboxes.restarts import container_restart, replacement_of
from api.sandboxes.sandbox import tracked_key
from api.sandboxes.snapshot import snapshot_named_by
from api.supervision import FROZEN_BY_DETECTION, PROGRAMS_IDENTIFIED
from controller.networkrules.conflicts import is_accepted, opens_at_all
from controller.podsecurity.hardening import harden
from controller.podsecurity.sandbox_policy import fixed_rules_of, verified_rules
from controller.podsecurity.violations import refusals
from controller.templates.desired import is_managed
from controller.templates.network_policy import network_policy_key, template_named_by
from controller.warmpool.desired import member_selector
from dataplane.egress.credentials import secret_named_by
from sandboxctl.advice import (
    MORE_MEMORY,
    NO_CONTROLLER,
    advice_for,
    has_archive_trouble,
    how_a_fix_applies,
    needs_an_edit,
)
from sandboxctl.resolve import NICKNAMES, reference

_MOST_WARNINGS = 2
_DELETED = "has been deleted"
_RECREATED = "SandboxPodRecreateBackoff"
# What a Warning event of these reasons means for something that is Ready again.
_LOSSES = {
    "SandboxMissing": "Its first Sandbox was deleted, so this one started empty.",
    _RECREATED: "An earlier pod failed and was replaced, so only files on its volumes were kept.",
}


@dataclass
class Link:
    """One object of the chain."""

    object: str
    healthy: bool
    state: str
    advice: str = ""
    warnings: list[str] = field(default_factory=list)


@dataclass
class Diagnosis:
    healthy: bool
    advice: str
    chain: list[Link]


async def diagnose(client: Client, subject: Resource) -> Diagnosis:
    walk = _Walk(client, subject.namespace)
    with contextlib.suppress(Forbidden):
        walk.events = await client.list(Event, subject.namespace)
    await walk.visit(subject)
    first = walk.chain[0]
    if first.healthy:
        return Diagnosis(True, " ".join(filter(None, [first.advice, *walk.caveats])), walk.chain)
    # Something missing or broken upstream explains the rest. Otherwise the deepest fault does.
    causes = [link.advice for link in walk.chain if link.advice and not link.healthy]
    return Diagnosis(False, walk.root_cause or causes[-1], walk.chain)


def _clash(
    template: SandboxTemplate, policy: SandboxPolicy | None, name: str
) -> tuple[str, str] | None:
    """The reason and the message, if its pods would be refused."""
    if policy is None or policy.deleting:
        return POLICY_NOT_FOUND, f'there is no SandboxPolicy "{name}"'
    pod = template.spec.pod_template
    harden(spec := unpack(pod.spec), policy.spec)
    if faults := refusals(spec, pod.metadata.annotations, policy.spec):
        return POLICY_VIOLATED, f'it does not meet SandboxPolicy "{name}": {"; ".join(faults)}'
    return None


def _was_out_of_memory(pod: Pod) -> bool:
    containers = (*pod.status.init_container_statuses, *pod.status.container_statuses)
    ends = (each.state.terminated or each.last_state.terminated for each in containers)
    return any(ended and ended.reason == "OOMKilled" for ended in ends)


@dataclass
class _Walk:
    """Visits an object and what it depends on, and adds a `Link` to `chain` for each."""

    client: Client
    namespace: str
    events: list[Event] = field(default_factory=list)
    chain: list[Link] = field(default_factory=list)
    root_cause: str = ""
    caveats: list[str] = field(default_factory=list)
    """Worth knowing even if it is Ready."""

    async def visit(self, obj: Resource) -> None:
        if isinstance(obj, SandboxClaim):
            await self._claim(obj)
        elif isinstance(obj, SandboxWarmPool):
            await self._pool(obj)
        elif isinstance(obj, SandboxTemplate):
            await self._template_as_it_would_start(obj)
        elif isinstance(obj, Sandbox):
            await self._sandbox(obj)
        elif isinstance(obj, ShortSandbox):
            await self._short_form(obj)

    async def _claim(self, claim: SandboxClaim) -> None:
        self._add_by_condition(claim)
        if not claim.status.conditions:
            self.root_cause = NO_CONTROLLER
        if pool := await self._follow(
            SandboxWarmPool, claim.pool_key, needed=not claim.sandbox_key
        ):
            self._add_pool(pool).advice = ""  # a short pool slows a claim, but does not stop it
            if not claim.sandbox_key:
                await self._visit_template(pool.template_key, needed=True)
        if claim.sandbox_key and (sandbox := await self._follow(Sandbox, claim.sandbox_key, False)):
            await self._visit_template(Key(self.namespace, sandbox.template_name), needed=False)
            self._add_by_condition(sandbox)
            await self._pod_of(sandbox)

    async def _pool(self, pool: SandboxWarmPool) -> None:
        self._add_pool(pool)
        if template := await self._follow(SandboxTemplate, pool.template_key):
            await self._template_as_it_would_start(template)
        members = await self.client.list(Sandbox, self.namespace, member_selector(pool))
        if unready := [m for m in members if m.controlled_by(pool) and not m.ready]:
            oldest = min(unready, key=lambda member: member.created)
            self._add_by_condition(oldest)
            await self._pod_of(oldest)

    async def _sandbox(self, sandbox: Sandbox) -> None:
        self._add_by_condition(sandbox)
        if sandbox.template_name:
            await self._visit_template(Key(self.namespace, sandbox.template_name), needed=False)
        await self._pod_of(sandbox)

    async def _short_form(self, short: ShortSandbox) -> None:
        self._add_by_condition(short)
        if short.spec.dedicated_namespace:
            self.chain[0].state += f"; in namespace {short.sandbox_key.namespace}"
        if short.status.reason("Ready") not in ("DependenciesReady", "DependenciesNotReady"):
            self.root_cause = self.chain[0].advice
        if short.status.namespace and (
            sandbox := await self._follow(Sandbox, short.sandbox_key, False)
        ):
            await self._sandbox(sandbox)

    async def _visit_template(self, key: Key, needed: bool) -> None:
        if template := await self._follow(SandboxTemplate, key, needed):
            await self._template(template)

    async def _template_as_it_would_start(self, template: SandboxTemplate) -> None:
        """Not for a claim or a Sandbox, which may have another policy, or an earlier template."""
        fault = None
        if name := policy_named_by(template):
            with contextlib.suppress(Forbidden):
                policy = await self.client.find(SandboxPolicy, Key(self.namespace, name))
                fault = _clash(template, policy, name)
        if key := not fault and snapshot_named_by(template):
            with contextlib.suppress(Forbidden, NotServed):
                found = await self.client.find(SandboxSnapshot, key)
                if found is None or found.status.phase == "Failed":
                    fault = "SnapshotNotFound", f'there is no usable SandboxSnapshot "{key.name}"'
        if fault:
            self._add(template, False, ": ".join(fault)).advice = advice_for(*fault, template)
        else:
            await self._template(template)

    async def _template(self, template: SandboxTemplate) -> None:
        if (named := policy_named_by(template)) is not None:
            self._add(template, True, f"its pods are under SandboxPolicy {named}")
            return
        if not is_managed(template):
            self._add(template, True, "its NetworkPolicy is unmanaged")
            return
        key = network_policy_key(template.key)
        try:
            policy = await self.client.find(NetworkPolicy, key)
        except Forbidden:
            self._add(template, True, "exists; you may not read its NetworkPolicy")
            return
        if policy and policy.controlled_by(template):
            self._add(template, True, f"NetworkPolicy {key.name} is in place")
            return
        link = self._add(template, False, f"has no NetworkPolicy {key.name} of its own")
        link.advice = f"Fix the template. {link.warnings[-1]}" if link.warnings else NO_CONTROLLER
        self.root_cause = link.advice

    async def _pod_of(self, sandbox: Sandbox) -> None:
        self.caveats += _supervision_caveats(sandbox)
        pod = None
        with contextlib.suppress(Forbidden):
            pod = await self.client.find(Pod, tracked_key(sandbox))
        if pod is None or not pod.controlled_by(sandbox):
            return
        await self._policy_of(sandbox, pod)
        required = sandbox.annotations.get(names.NETWORK_POLICY) == "required"
        if required and not policy_named_by(sandbox):
            await self._note_openings(pod, lambda other: bool(template_named_by(other)))
        scheduled = pod.status.condition("PodScheduled")
        unplaced = ""
        if scheduled and scheduled.status == "False":
            unplaced = f"{scheduled.reason}: {scheduled.message}"
        node = f" on {pod.spec.node_name}" if pod.spec.node_name else ""
        restart, out_of_memory = container_restart(pod), _was_out_of_memory(pod)
        parts = [pod.status.phase + node, pod.trouble or unplaced, restart]
        link = self._add(pod, pod.ready, state := "; ".join(filter(None, parts)))
        if sandbox.status.reason("Ready") in POLICY_FAULTS:
            return  # the Sandbox has said why
        self._note_replacement(pod)
        if pod.ready and restart:
            logs = f"Read why: `kubectl -n {pod.namespace} logs -p {pod.name}`."
            self.caveats += [
                f"It runs, but {restart}, which lost its processes and its files outside volumes.",
                f"{MORE_MEMORY} {how_a_fix_applies(sandbox)}" if out_of_memory else logs,
            ]
        elif out_of_memory and not pod.ready:
            link.advice = f"It ran out of memory. {MORE_MEMORY}"
        elif not pod.ready and not pod.ended:
            link.advice = advice_for("", " ".join([state, *link.warnings]), pod)
        if link.advice and (pod.trouble or unplaced):
            link.advice += f" {how_a_fix_applies(sandbox)}"
            for each in self.chain:  # they would only say the same again
                each.warnings.clear()

    def _note_replacement(self, pod: Pod) -> None:
        if replaced := replacement_of(pod):
            self.caveats = [each for each in self.caveats if each != _LOSSES[_RECREATED]]
            self.caveats.append(f"It runs, but {replaced}")

    async def _policy_of(self, sandbox: Sandbox, pod: Pod) -> None:
        if (name := policy_named_by(sandbox)) is None:
            return
        if not (policy := await self._follow(SandboxPolicy, Key(pod.namespace, name), False)):
            if name and self.chain[-1].state == _DELETED:
                self.caveats.append(
                    f"It runs on as it was, but could not start another pod without {name}."
                )
            return
        faults = [c.message for c in policy.status.conditions if c.status != "True"]
        state = f"network {policy.spec.network}"
        if egress := policy.spec.egress:
            state += f", egress in {egress.mode} mode; `sandboxctl doctor` checks the gateway"
            faults += await self._faults_of_claims_secret(sandbox, egress)
        self._add(policy, not faults, "; ".join([state, *faults]))
        await self._note_openings(pod, lambda other: is_accepted(other, policy))
        if faults:
            self.caveats.append(f"It runs, but {faults[0]}.")
        elif verified_rules(pod) not in ("", fixed_rules_of(policy.spec)):
            self.caveats.append(
                "Its pod started under earlier rules. Suspend and resume it to apply the edit."
            )
        elif policy.spec.network == "none":
            self.caveats.append(
                "It has network none, which shuts out the router too: use kubectl exec."
            )

    async def _note_openings(self, pod: Pod, is_meant: Callable[[NetworkPolicy], bool]) -> None:
        with contextlib.suppress(Forbidden):
            self.caveats += [
                f'NetworkPolicy "{other.name}" also selects its pod, and opens it further.'
                for other in await self.client.list(NetworkPolicy, pod.namespace)
                if not is_meant(other) and opens_at_all(other, pod.labels)
            ]

    async def _faults_of_claims_secret(self, sandbox: Sandbox, egress: Egress) -> list[str]:
        key = sandbox.controller_key(SandboxClaim)
        if not (key and any(each.from_claim for each in egress.credentials)):
            return []
        with contextlib.suppress(Forbidden, NotFound):
            name = secret_named_by(await self.client.get(SandboxClaim, key))
            secret = await self.client.find(Secret, Key(key.namespace, name))
            if not name:
                return [f"its claim names no Secret in {names.SECRET}"]
            if not (secret and secret.labels.get(names.CREDENTIAL) == "true"):
                return [f'there is no Secret "{name}" labelled {names.CREDENTIAL}=true']
        return []

    async def _follow(self, kind: type[R], key: Key, needed: bool = True) -> R | None:
        name = f"{NICKNAMES.get(kind, kind.info.kind.lower())}/{key.name}"
        try:
            found = await self.client.find(kind, key)
        except Forbidden:
            self.chain.append(Link(name, True, "you may not read it"))
            return None
        if found is None:
            advice = f"Create {name} in namespace {self.namespace}, or correct the name."
            state = "not found" if needed else _DELETED
            self.chain.append(Link(name, not needed, state, advice if needed else ""))
            self.root_cause = self.root_cause or self.chain[-1].advice
        return found

    def _add_pool(self, pool: SandboxWarmPool) -> Link:
        ready, wanted = pool.status.ready_replicas, pool.spec.replicas
        if fault := fault_in(pool.annotations):
            link = self._add(pool, False, f"{ready} of {wanted} ready; {fault}")
            link.warnings = [note for note in link.warnings if "InvalidAnnotation" not in note]
            edit = f"kubectl edit -n {pool.namespace} swp {pool.name}"
            link.advice = f"Correct the annotation of the pool with `{edit}`."
            self.caveats.append(link.advice)
            return link
        seen = pool.status.observed_generation > 0
        link = self._add(pool, seen and ready >= wanted, f"{ready} of {wanted} ready")
        if not link.healthy:
            link.advice = advice_for("", " ".join(link.warnings), pool) if seen else NO_CONTROLLER
        return link

    def _add_by_condition(self, obj: Sandbox | ShortSandbox | SandboxClaim) -> None:
        if obj.deleting:  # which moves its generation past its status
            self._add_terminating(obj)
            return
        reasons = {event.reason for event in self.events if event.regarding.uid == obj.uid}
        self.caveats += [loss for reason, loss in _LOSSES.items() if reason in reasons]
        if (ready := obj.status.condition("Ready")) is None:
            self._add(obj, False, "has no status yet").advice = NO_CONTROLLER
            return
        hibernating = ready.reason in (IDLE, ARCHIVED, RESTORING)
        resting = ready.reason in (IDLE, ARCHIVED) and not has_archive_trouble(ready.message)
        serving = obj.ready and not hibernating  # an idle claim is Ready
        link = self._add(obj, serving or resting, f"{ready.reason}: {ready.message}")
        if hibernating:
            link.warnings.clear()  # the message has the latest failure
        if not serving and link.state == self.chain[0].state and link is not self.chain[0]:
            link.state = f"{ready.reason}, as above"
        if ready.observed_generation < obj.metadata.generation:
            link.advice = f"Its last edit has not been acted on yet. {NO_CONTROLLER}"
        elif not serving:
            link.advice = advice_for(ready.reason, ready.message, obj)
            if isinstance(obj, Sandbox) and obj.template_name and needs_an_edit(ready.message):
                link.advice += f" {how_a_fix_applies(obj)}"

    def _add_terminating(self, obj: Resource) -> None:
        link = self._add(obj, False, "is being deleted")
        link.advice = f"It waits for its finalizers: {', '.join(obj.metadata.finalizers)}."
        if isinstance(obj, Sandbox) and names.ARCHIVE_FINALIZER in obj.metadata.finalizers:
            failure = readable_record_of(obj).failure
            link.state += f"; {failure or 'an archiver pod is removing its archive'}"
            link.advice = (
                "It goes once its archive is removed. To leave the archive in storage instead:"
                f" kubectl annotate -n {obj.namespace} sandboxes.agents.x-k8s.io {obj.name}"
                f" {names.KEEP_ARCHIVE}=true"
            )
        self.root_cause = link.advice

    def _add(self, obj: Resource, healthy: bool, state: str) -> Link:
        about = [e for e in self.events if e.regarding.uid == obj.uid and e.type == "Warning"]
        about.sort(key=lambda event: (event.created, event.event_time or ""))
        notes = [f"{event.reason}: {event.note}" for event in about if event.note not in state]
        link = Link(
            reference(obj), healthy, state, warnings=[] if healthy else notes[-_MOST_WARNINGS:]
        )
        self.chain.append(link)
        return link


def _supervision_caveats(sandbox: Sandbox) -> list[str]:
    frozen, identified = map(sandbox.status.condition, (FROZEN_BY_DETECTION, PROGRAMS_IDENTIFIED))
    caveats = [f"It is frozen. {frozen.message}."] if frozen else []
    if identified and identified.reason == "Unidentified":
        caveats.append(identified.message.rpartition(" The key")[0])
    return caveats
