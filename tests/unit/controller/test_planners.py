"""The pure decisions of the Sandbox and pool reconcilers, as tables."""

from datetime import UTC, datetime, timedelta

import pytest

from api import Condition, ObjectMeta, Pod, unpack
from api.core import PodIP, PodStatus
from api.sandboxes import names
from api.sandboxes.sandbox import SandboxStatus
from controller import Settings
from controller.sandbox.desired import metadata_patch
from controller.sandbox.pods import PodState
from controller.sandbox.service import service_ports
from controller.sandbox.status import Observed, status_of
from controller.templates.desired import sandbox_spec_of
from controller.templates.staleness import Revision
from controller.warmpool.plan import Member, due_ready_by, plan
from controller.warmpool.state import RefillLimit
from tests.support import pod_template, sandbox, template, volume
from workqueue import Clock

NOON = datetime(2030, 1, 1, 12, tzinfo=UTC)
PUBLIC_DNS = {"dnsPolicy": "None", "dnsConfig": {"nameservers": ["8.8.8.8", "1.1.1.1"]}}


def test_service_ports_are_distinct_sorted_and_uniquely_named():
    def ports(*declared):
        return [
            dict(zip(("containerPort", "name", "protocol"), port, strict=False))
            for port in declared
        ]

    spec = {
        "containers": [
            {"ports": ports((90, "web"), (80, "web"), (0, "zero"), (53, "", "UDP"), (53,))},
            {"ports": ports((90, "again"), (70, "p-80-tcp"))},
        ],
        "initContainers": [
            {"ports": ports((1, "once"))},
            {"ports": ports((2, "sidecar")), "restartPolicy": "Always"},
        ],
    }
    assert [(port.port, port.name) for port in service_ports(spec)] == [
        (2, "sidecar"),
        (53, "p-53-tcp"),
        (53, "p-53-udp"),
        (70, "p-80-tcp"),
        (80, "p-80-tcp-2"),
        (90, "web"),
    ]


@pytest.mark.parametrize(
    ("addresses", "has_service", "message"),
    [
        ((), True, "Pod is Ready but has no podIPs yet; Service Exists"),
        ((PodIP(ip="10.0.0.1"),), False, "Pod is Ready; Service does not exist"),
    ],
)
def test_a_ready_pod_is_not_enough(addresses, has_service, message):
    status = PodStatus(
        phase="Running", conditions=(Condition.true("Ready", ""),), pod_ips=addresses
    )
    found = Observed(PodState(Pod(metadata=ObjectMeta(), status=status)), has_service)
    ready = status_of(sandbox(service=True), found, "cluster.local", NOON).condition("Ready")
    assert (ready.status, ready.reason, ready.message) == ("False", "DependenciesNotReady", message)


def test_reserved_keys_that_were_once_propagated_are_scrubbed():
    listed = {names.PROPAGATED_LABELS: f"{names.POOL_HASH},{names.NAME_HASH}"}
    labels = {names.POOL_HASH: "x", names.NAME_HASH: names.name_hash("box"), names.SANDBOX_UID: "u"}
    pod = Pod(metadata=ObjectMeta(labels=labels, annotations=listed))
    assert metadata_patch(sandbox(meta={"uid": "u"}), pod)["metadata"]["labels"] == {
        names.POOL_HASH: None
    }


def with_conditions(box, *conditions):
    return box.replace(status=SandboxStatus(conditions=conditions))


def member(code, minute):
    """r: ready, s: stale, o: overdue, u: unschedulable."""
    box = sandbox(f"{code}{minute}", meta={"creation_timestamp": NOON + timedelta(minutes=minute)})
    ready = Condition.true("Ready", "") if "r" in code else Condition.false("Ready", "")
    placed = (
        Condition.false("PodScheduled", "Unschedulable")
        if "u" in code
        else Condition.true("PodScheduled", "")
    )
    return Member(with_conditions(box, ready, placed), stale="s" in code, overdue="o" in code)


@pytest.mark.parametrize(
    ("replicas", "codes", "terminating", "recreate", "add", "remove"),
    [
        (3, ["r"], 0, False, 2, []),
        (3, ["-"], 1, False, 1, []),
        (1, ["-", "r", "r"], 0, False, 0, ["r2", "-0"]),
        (2, ["o", "uo"], 0, False, 0, ["o0"]),
        (2, ["rs", "s"], 0, False, 0, []),
        (2, ["rs", "s"], 0, True, 0, ["s1"]),
        (8, ["rs"] * 8, 0, True, 0, ["rs0", "rs1"]),
        (4, ["rs", "rs", "rs", "-"], 0, True, 0, []),
        (1, ["rs"], 0, True, 1, []),
        (1, ["rs", "r"], 0, True, 0, ["rs0"]),
        (0, ["rs"], 0, True, 0, ["rs0"]),
    ],
)
def test_pool_plans(replicas, codes, terminating, recreate, add, remove):
    planned = plan(
        replicas, [member(code, n) for n, code in enumerate(codes)], terminating, recreate
    )
    assert (planned.add, [m.sandbox.name for m in planned.remove]) == (add, remove)


@pytest.mark.parametrize(
    "restart", [Condition.false("Ready", ""), Condition.true("PodScheduled", "")]
)
def test_an_old_members_grace_restarts_at_a_blip_or_when_it_gets_a_node(restart):
    old = sandbox(meta={"creation_timestamp": NOON - timedelta(days=1)})
    box = with_conditions(old, restart.replace(last_transition_time=NOON))
    assert due_ready_by(box, timedelta(minutes=5)) == NOON + timedelta(minutes=5, seconds=1)


def test_steady_claims_do_not_extend_the_replenish_delay():
    refill_limit = RefillLimit(Settings(pool_replenish_delay_seconds=100), Clock())
    refill_limit.observe(3, 5)
    assert refill_limit.allow(2) == 2
    refill_limit.observe(2, 5)
    first = refill_limit.wait()
    refill_limit.observe(1, 5)
    assert refill_limit.allow(4) == 0
    assert refill_limit.wait() <= first
    refill_limit.observe(5, 5)
    assert refill_limit.wait() == 0


def made_elsewhere(pod, tpl="tpl", annotations=None, **spec):
    labels = {names.TEMPLATE_HASH: names.name_hash(tpl), names.TEMPLATE_CONTENT_HASH: "theirs"}
    return sandbox(
        meta={"labels": labels, "annotations": annotations or {}}, pod_template=pod, **spec
    )


@pytest.mark.parametrize(
    ("written", "stored", "stale"),
    [
        (
            {"resources": {"limits": {"state": "1024Mi"}}},
            {"resources": {"limits": {"state": "1Gi"}}},
            False,
        ),
        ({"resources": {"limits": {"cpu": 1}}}, {"resources": {"limits": {"cpu": "1001m"}}}, True),
        ({}, {"resources": {}}, False),
        (
            {"env": [{"name": "A", "value": ""}], "args": [], "tty": False},
            {"env": [{"name": "A"}]},
            False,
        ),
        ({"securityContext": {"runAsUser": 0}}, {"securityContext": {}}, True),
        ({"securityContext": {"privileged": False}}, {"securityContext": {}}, True),
        ({"args": [""]}, {}, True),
    ],
)
def test_members_are_compared_by_meaning(written, stored, stale):
    revision = Revision(template(pod_template=pod_template(container=written)), Settings())
    pod = pod_template(container=stored, automountServiceAccountToken=False, **PUBLIC_DNS)
    assert revision.outdates(made_elsewhere(pod)) is stale


def test_the_template_name_service_and_volumes_count_too():
    revision = Revision(
        template(volume_claim_templates=(volume(labels={"new": "label"}),)), Settings()
    )
    pod, same = revision.spec.pod_template, (volume(size="1024Mi"),)
    assert not revision.outdates(made_elsewhere(pod, volume_claim_templates=same))
    assert revision.outdates(made_elsewhere(pod, "other", volume_claim_templates=same))
    assert revision.outdates(made_elsewhere(pod, volume_claim_templates=same, service=False))
    assert revision.outdates(made_elsewhere(pod, volume_claim_templates=(volume(size="2Gi"),)))


def test_a_change_of_network_mode_outdates_our_members_but_not_inherited_ones():
    revision = Revision(template(network_policy_management="Unmanaged"), Settings())
    pod = pod_template(automountServiceAccountToken=False, **PUBLIC_DNS)
    assert not revision.outdates(made_elsewhere(pod))
    assert revision.outdates(made_elsewhere(pod, annotations={names.NETWORK_POLICY: "required"}))


def test_secure_defaults_keep_what_the_user_wrote():
    pod = pod_template(automountServiceAccountToken=True, dnsConfig={"searches": ["corp"]})
    spec = unpack(
        sandbox_spec_of(
            template(pod_template=pod), Settings(dns_servers=("9.9.9.9",))
        ).pod_template.spec
    )
    assert spec["automountServiceAccountToken"] is True
    assert spec["dnsConfig"] == {"searches": ["corp"], "nameservers": ["9.9.9.9"]}


def test_a_member_that_has_not_had_its_turn_is_not_broken():
    assert not Member(sandbox(), overdue=True).broken
