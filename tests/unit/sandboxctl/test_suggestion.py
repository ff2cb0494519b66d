"""`sandboxctl audit --suggest`, judged by the gateway's own rules."""

import pytest

from api import Egress, EgressRule, Peer, SandboxPolicySpec
from api.clock import utc_now
from dataplane.egress.rules import HostRules
from dataplane.egress.targets import Target, readings_of
from sandboxctl.audit.suggestion import TooMany, suggest
from sandboxctl.audit.timeline import Entry, merged

GATED = SandboxPolicySpec(egress=Egress(mode="audit"))


def entry(**facts):
    return Entry(msg="", ts=utc_now(), sandbox="a/b", **{"port": 443, **facts})


def request(path, **facts):
    usual = {"host": "a.test", "method": "GET", "rule": "all", "program": "/bin/a"}
    return entry(path=path[:256], **usual | facts)


@pytest.mark.parametrize(
    ("paths", "patterns"),
    [
        (["/", "/a/b", "/a/b"], ("/", "/a/b")),
        (["/a%20b", "/c*d*e", "/f/**"], ("/a b", "/c*", "/f/*")),
        ([f"/x/{n % 2}/{n}" for n in range(40)], ("/x/0/**", "/x/1/**")),
        ([f"/{n}" for n in range(40)], ("/**",)),
        (["/long/" + "a" * 300], ("/long/**",)),
        (["/@scope%2fname"], ("/@scope/name",)),
    ],
)
def test_paths_are_as_narrow_as_fits(paths, patterns):
    egress = suggest([request(path) for path in paths], GATED).spec.egress
    assert (egress.mode, egress.rules[0].paths) == ("enforce", patterns)
    rules = HostRules(egress, Target("a.test", 443), ["/bin/a"])
    assert all(rules.request_verdict("GET", r).allowed for p in paths for r in readings_of(p))


def test_what_was_detected_is_left_out_and_what_was_refused_is_marked():
    spec, notes = suggest(
        [
            entry(kind="connect", host="model.test", via_gateway=True, rule="models"),
            request("/v1", host="model.test"),
            request("", method="CONNECT", decision="refused", no_identity="it is a copy"),
        ],
        GATED,
    )
    (rule,) = spec.egress.rules
    assert (rule.hosts, rule.methods, rule.programs) == (("a.test",), (), ())
    assert notes == [
        'Left out, as "models" detects it: model.test:443',
        '"a.test-1" allows what the rules did not. Check it.',
    ]


def test_without_a_gateway_it_lists_addresses():
    tried = [
        ("1.2.3.2", 443, "udp"),
        ("1.2.3.1", 443, "tcp"),
        ("127.0.0.1", 80, "tcp"),
        ("10.96.0.10", 53, "udp"),
    ]
    entries = [entry(kind="connect", address=a, port=n, protocol=p) for a, n, p in tried]
    spec = suggest(entries, SandboxPolicySpec(network="internet")).spec
    assert (spec.network, spec.dns) == ("restricted", True)
    assert spec.allow_to == (Peer(cidr="1.2.3.1/32", ports=(443,)),)


def test_more_than_a_policy_holds_is_refused():
    with pytest.raises(TooMany, match="129 rules"):
        suggest([request("/", host=f"h{n}.test") for n in range(129)], GATED)


def test_denials_stay():
    denial = EgressRule(name="admin", hosts=("a.test",), action="deny", paths=("/admin/**",))
    current = SandboxPolicySpec(egress=Egress(rules=(denial,)))
    spec, notes = suggest([request("/admin", rule="admin", decision="refused")], current)
    assert (spec, notes) == (current, ['Left out, as "admin" denies it: a.test:443'])


def test_what_one_router_missed_is_no_gap_if_another_has_it():
    seen = [entry(kind="exec", run="r", number=number) for number in (1, 2, 2, 4)]
    gaps = [entry(kind="dropped", run="r", count=n, until=n) for n in (2, 4, 4)]
    assert [(e.number, e.count) for e in merged(seen + gaps)] == [(1, 0), (2, 0), (4, 0), (0, 1)]


def test_a_peer_stays_if_a_private_address_was_used_and_opens_no_dns():
    peer = Peer(namespace="data", labels={"app": "db"}, ports=(5432,))
    current = SandboxPolicySpec(allow_to=(peer, Peer(cidr="0.0.0.0/0")))
    used = [entry(kind="connect", address="10.96.0.9", port=n, protocol="tcp") for n in (53, 5432)]
    assert suggest(used, current) == (SandboxPolicySpec(allow_to=(peer,)), [])
    assert suggest([], current).spec == SandboxPolicySpec()
