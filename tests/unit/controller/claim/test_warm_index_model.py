"""The index of pool members against a scan of the whole cache."""

import contextlib
import itertools
import os
from collections import Counter
from datetime import UTC, datetime

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from api import Client, Condition, Key, Sandbox
from api.sandboxes import names
from api.sandboxes.sandbox import SandboxStatus
from controller import controller_reference
from controller.claim.warm_index import WarmIndex
from informers import Informer, Scope
from tests.support import claim, pool, sandbox

NAMES = "abcdef"
LABELS = {names.POOL_HASH: "p", names.TEMPLATE_HASH: "t"}


def stored(obj, uid):
    return obj.replace(metadata=obj.metadata.replace(namespace="ns", uid=uid))


POOL, SUCCESSOR = stored(pool(), "first"), stored(pool(), "second")
CLAIM = stored(claim(), "claim")
READY = Condition.true("Ready", "DependenciesReady")
STARTING = Condition.false("Ready", "DependenciesNotReady")

# Each keeps a Sandbox from being handed out.
FLAWS = {
    "claimed": {"meta": {"owner_references": (controller_reference(CLAIM),)}},
    "orphaned": {"meta": {"owner_references": ()}},
    "deleting": {"meta": {"deletion_timestamp": datetime(2030, 1, 1, tzinfo=UTC)}},
    "unlabelled": {"meta": {"labels": {names.POOL_HASH: "p"}}},
    "suspended": {"spec": {"operating_mode": "Suspended"}},
    "failed": {"status": {"conditions": (Condition.false("Ready", "PodFailed"),)}},
}
FILTERS = [lambda _: True, lambda member: member.name in "ace"]


def is_ours(key):
    return key.name in NAMES[::2]


class WarmIndexMachine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.informer = Informer(Client(os.devnull), Sandbox, Scope())
        self.index = WarmIndex(self.informer)
        self.versions = itertools.count(1)
        self.flawed = {}
        self.reservations = {}

    @rule(
        name=st.sampled_from(NAMES),
        replaced=st.booleans(),
        owner=st.sampled_from([POOL, POOL, POOL, SUCCESSOR]),
        conditions=st.sampled_from([(READY,), (READY,), (STARTING,), ()]),
        addresses=st.sampled_from([("10.0.0.1",), ("10.0.0.1",), ()]),
        node=st.sampled_from(["one", "two", ""]),
        flaw=st.sampled_from([None] * 12 + list(FLAWS)),
    )
    def write(self, name, replaced, owner, conditions, addresses, node, flaw):
        version, old = str(next(self.versions)), self.informer.get(Key("ns", name))
        meta = {
            "namespace": "ns",
            "uid": old.uid if old and not replaced else f"uid-{version}",
            "resource_version": version,
            "labels": LABELS,
            "owner_references": (controller_reference(owner),),
        }
        status = {"conditions": conditions, "pod_ips": addresses, "node_name": node}
        parts = FLAWS.get(flaw, {})
        box = sandbox(name, meta | parts.get("meta", {}), **parts.get("spec", {}))
        self.flawed[name] = flaw is not None
        self.informer.changed(box.replace(status=SandboxStatus(**status | parts.get("status", {}))))

    @rule(name=st.sampled_from(NAMES))
    def delete(self, name):
        if box := self.informer.get(Key("ns", name)):
            self.informer.deleted(box)

    @precondition(lambda self: self.index.best(POOL, FILTERS[0], is_ours))
    @rule()
    def reserve(self):
        member = self.index.best(POOL, FILTERS[0], is_ours)
        self.reservations[member.uid] = reservation = contextlib.ExitStack()
        reservation.enter_context(self.index.reserved(member))

    @precondition(lambda self: self.reservations)
    @rule(data=st.data())
    def release(self, data):
        self.reservations.pop(data.draw(st.sampled_from(sorted(self.reservations)))).close()

    def scan(self, owner):
        free = (box for box in self.informer.store if box.uid not in self.reservations)
        return [box for box in free if box.controlled_by(owner) and not self.flawed[box.name]]

    @invariant()
    def the_best_is_as_good_as_any_that_a_scan_finds(self):
        for owner, acceptable in itertools.product([POOL, SUCCESSOR], FILTERS):
            addressed = [box for box in self.scan(owner) if box.status.pod_ips]
            left = Counter((box.ready, box.status.node_name) for box in addressed)
            merits = [
                (
                    (box.ready, bool(box.status.node_name), left[box.ready, box.status.node_name]),
                    box,
                )
                for box in filter(acceptable, addressed)
            ]
            highest = max((merit for merit, _ in merits), default=None)
            best = [box for merit, box in merits if merit == highest]
            assert self.index.best(owner, acceptable, is_ours) in (best or [None])

    @invariant()
    def it_knows_whether_a_member_is_starting(self):
        for owner in (POOL, SUCCESSOR):
            starting = any(not box.status.pod_ips for box in self.scan(owner))
            assert any(self.index.starting(owner)) == starting


TestTheIndexAgreesWithAScan = WarmIndexMachine.TestCase
