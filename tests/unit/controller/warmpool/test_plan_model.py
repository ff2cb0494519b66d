"""A pool that follows its plans, while claims, edits and failures happen to it."""

import dataclasses
import itertools
from datetime import UTC, datetime, timedelta

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule

from api import Condition
from api.sandboxes.sandbox import SandboxStatus
from controller.warmpool.plan import Member, Plan, plan
from tests.support import sandbox

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
PLACED = Condition.true("PodScheduled", "")
STATES = {
    "ready": (Condition.true("Ready", ""), PLACED),
    "starting": (Condition.false("Ready", ""), PLACED),
    "unschedulable": (
        Condition.false("Ready", ""),
        Condition.false("PodScheduled", "Unschedulable"),
    ),
    "refused": (Condition.false("Ready", "ReconcilerError"),),
    "invalid": (Condition.false("Ready", "InvalidConfiguration"),),
}
sizes = st.sampled_from([1, 1, 0, 2, 3, 4, 7, 8, 13])


def in_state(member, state, **flags):
    status = SandboxStatus(conditions=STATES[state])
    flags = {} if state == "ready" else flags
    return Member(member.sandbox.replace(status=status), member.stale, **flags)


def count_ready(members):
    return sum(member.ready for member in members)


class PoolMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.replicas, self.recreate = 0, False
        self.members, self.terminating = [], 0
        self.numbers = itertools.count()

    @initialize(replicas=sizes, recreate=st.booleans())
    def a_full_pool(self, replicas, recreate):
        self.replicas, self.recreate = replicas, recreate
        self.members = [in_state(self.new_member(), "ready") for _ in range(replicas)]

    def teardown(self):
        """Once nothing more goes wrong, it converges, and then has nothing to do."""
        for _ in range(2 * self.replicas + 3):
            self.everything_in_progress_ends_well()
            self.follow_the_plan(batch=100)
        assert self.next_plan() == Plan(add=0, remove=[])
        assert len(self.members) == count_ready(self.members) == self.replicas
        assert not (self.recreate and any(member.stale for member in self.members))

    def new_member(self):
        number = next(self.numbers)
        meta = {"creation_timestamp": NOON + timedelta(seconds=number // 2)}
        return in_state(Member(sandbox(f"member-{number}", meta)), "starting")

    def next_plan(self):
        return plan(self.replicas, self.members, self.terminating, self.recreate)

    def pick(self, data):
        return self.members.pop(data.draw(st.integers(0, len(self.members) - 1)))

    @rule(batch=st.sampled_from([100, 1, 2]))
    def follow_the_plan(self, batch):
        planned = self.next_plan()
        kept = [member for member in self.members if member not in planned.remove]
        assert len(kept) + len(planned.remove) == len(self.members), "a member removed twice"
        self.check_size(planned, kept)
        self.check_removals(planned, kept)
        leaving = planned.remove[:batch]
        self.terminating += len(leaving)
        self.members = [member for member in self.members if member not in leaving]
        self.members += [self.new_member() for _ in range(min(batch, planned.add))]

    def check_size(self, planned, kept):
        rolling = self.recreate and any(m.stale and m.ready for m in self.members)
        most = 2 if rolling and self.replicas == 1 else self.replicas
        assert len(kept) + planned.add <= most
        if planned.add:
            assert len(self.members) + self.terminating + planned.add <= most

    def check_removals(self, planned, kept):
        rolled_at_once = max(1, self.replicas // 4) if self.recreate and self.replicas > 1 else 0
        floor = min(count_ready(self.members), self.replicas - rolled_at_once)
        assert count_ready(kept) >= floor
        if len(self.members) <= self.replicas:
            for member in planned.remove:
                assert member.stale or (member.overdue and not member.unschedulable)

    @rule(replicas=sizes)
    def scale(self, replicas):
        self.replicas = replicas

    @rule(recreate=st.booleans())
    def the_template_changes(self, recreate):
        self.recreate = recreate
        self.members = [dataclasses.replace(member, stale=True) for member in self.members]

    @precondition(lambda self: self.members)
    @rule(data=st.data())
    def a_member_is_claimed(self, data):
        self.pick(data)

    @precondition(lambda self: self.members)
    @rule(
        data=st.data(),
        state=st.sampled_from(list(STATES)),
        overdue=st.booleans(),
        troubled=st.booleans(),
    )
    def a_member_changes(self, data, state, overdue, troubled):
        changed = in_state(self.pick(data), state, overdue=overdue, troubled=troubled)
        self.members.append(changed)

    @precondition(lambda self: self.terminating)
    @rule()
    def a_member_has_terminated(self):
        self.terminating -= 1

    @rule()
    def everything_in_progress_ends_well(self):
        self.terminating = 0
        self.members = [m if m.ready or m.broken else in_state(m, "ready") for m in self.members]


TestAPoolKeepsItsBoundsAndConverges = PoolMachine.TestCase
