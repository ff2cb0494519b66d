"""Decide which members a pool adds and removes. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from api import Sandbox
from api.clock import later
from api.sandboxes.policy import POLICY_FAULTS

# Status times are cut to whole seconds, and must never make a member look older than it is.
_TIMESTAMP_SLACK = timedelta(seconds=1)
_WAITING_FOR_A_NODE = ("Unschedulable", "SchedulingGated")
_INVALID = ("InvalidConfiguration", *POLICY_FAULTS)
_ROLLED_AT_ONCE = 0.25


@dataclass(frozen=True)
class Member:
    sandbox: Sandbox
    stale: bool = False
    overdue: bool = False
    """It has had its time to become Ready."""
    troubled: bool = False
    """A container cannot start, keeps exiting or is not ready, or it lacks a snapshot's files."""
    unfit: bool = False
    """It started under other rules than its template's policy now has, so it is not handed out."""

    @property
    def ready(self) -> bool:
        return self.sandbox.ready

    @property
    def unschedulable(self) -> bool:
        return self.sandbox.status.reason("PodScheduled") in _WAITING_FOR_A_NODE

    @property
    def refused(self) -> bool:
        return self.sandbox.status.reason("Ready") in ("ReconcilerError", *_INVALID)

    @property
    def blocked(self) -> bool:
        """Waiting for a node, quota, a policy or its turn, as its replacement would."""
        status = self.sandbox.status
        podless = not (status.is_true("PodScheduled") or status.is_true("Finished"))
        waiting = status.reason("PodScheduled") == "PodAbsent" and not self.sandbox.suspended
        return self.unschedulable or (
            podless and (self.refused or waiting or not status.conditions)
        )

    @property
    def broken(self) -> bool:
        return self.overdue and not self.blocked


@dataclass(frozen=True)
class Plan:
    add: int = 0
    remove: Sequence[Member] = ()


def due_ready_by(sandbox: Sandbox, grace: timedelta) -> datetime | None:
    """The grace runs from when it last stopped being Ready, or got its node. None if Ready."""
    status = sandbox.status
    if sandbox.ready:
        return None
    if status.is_true("Finished"):
        return status.since("Finished")
    scheduled = status.since("PodScheduled") if status.is_true("PodScheduled") else None
    start = max(filter(None, [sandbox.created, status.since("Ready"), scheduled]))
    return later(start, grace + _TIMESTAMP_SLACK)


def plan(replicas: int, members: Sequence[Member], terminating: int, recreate: bool) -> Plan:
    if unfit := [member for member in members if member.unfit]:
        return Plan(remove=unfit)
    # A pool of one cannot roll without either running empty or briefly holding two.
    surge = recreate and replicas == 1 and any(m.stale and m.ready for m in members)
    target = replicas + surge
    if len(members) > target:
        best_first = sorted(members, key=lambda m: (not m.ready, m.sandbox.created))
        return Plan(remove=best_first[target:])
    remove = [m for m in members if m.broken or (m.stale and _is_useless(m, recreate))]
    if recreate:
        remove += _next_to_roll(replicas, members)
    # A terminating member still holds its capacity.
    return Plan(add=max(0, target - len(members) - terminating), remove=remove)


def _is_useless(stale: Member, recreate: bool) -> bool:
    """Once a template is fixed, the members that it broke go without waiting."""
    return not stale.ready and (
        recreate or stale.overdue or stale.refused or stale.troubled or stale.unschedulable
    )


def _next_to_roll(replicas: int, members: Sequence[Member]) -> list[Member]:
    """If the new template never turns Ready, the roll stops here with most of the pool intact."""
    ready = [member for member in members if member.ready]
    keep_ready = max(1, replicas - max(1, int(replicas * _ROLLED_AT_ONCE)))
    return [member for member in ready if member.stale][: max(0, len(ready) - keep_ready)]
