"""The parts of NetworkPolicy that our own policies do not use, as rules. e2e sends the packets."""

import pytest

from api import NetworkPolicy, ObjectMeta
from envtest.node.firewall import Endpoint, Firewall

WEB = Endpoint("10.244.0.2", "a", {"app": "web"}, {("http", "TCP"): 8080})
NEAR = Endpoint("10.244.0.3", "a", {"app": "client"})
FAR = Endpoint("10.244.0.4", "b", {"app": "client", "tier": "x"})


def entering(*rules):
    spec = {
        "podSelector": {"matchLabels": {"app": "web"}},
        "policyTypes": ["Ingress"],
        "ingress": rules,
    }
    policy = NetworkPolicy(metadata=ObjectMeta(name="p", namespace="a"), spec=spec)
    ruleset = Firewall([WEB, NEAR, FAR], [policy], {"a": {}, "b": {"team": "b"}}).ruleset()
    *allowed, unisolated, last = (
        ruleset.partition("chain entering {\n")[2].partition("\n}")[0].split("\n")
    )
    assert (unisolated, last) == ("ip daddr { 10.244.0.3, 10.244.0.4 } return", "drop")
    return [" ".join(rule.split()[5:-1]) for rule in allowed]


def having(key, operator, *values):
    return {"matchExpressions": [{"key": key, "operator": operator, "values": values}]}


@pytest.mark.parametrize(
    ("rule", "expected"),
    [
        ({}, [""]),
        (
            {"from": [{"podSelector": {"matchLabels": {"app": "client"}}}]},
            ["ip saddr { 10.244.0.3 }"],
        ),
        ({"from": [{"podSelector": {"matchLabels": {"app": "nobody"}}}]}, []),
        ({"from": [{"namespaceSelector": having("team", "In", "b")}]}, ["ip saddr { 10.244.0.4 }"]),
        (
            {"from": [{"namespaceSelector": {}, "podSelector": having("tier", "Exists")}]},
            ["ip saddr { 10.244.0.4 }"],
        ),
        ({"from": [{"podSelector": having("app", "NotIn", "web")}]}, ["ip saddr { 10.244.0.3 }"]),
        ({"from": [{"podSelector": having("app", "DoesNotExist")}]}, []),
        ({"from": [{"ipBlock": {"cidr": "::/0"}}]}, []),
        (
            {"ports": [{"protocol": "UDP", "port": 5, "endPort": 9}]},
            ["meta l4proto udp th dport 5-9"],
        ),
        (
            {"ports": [{"protocol": "TCP", "port": "http"}]},
            ["ip daddr { 10.244.0.2 } meta l4proto tcp th dport 8080"],
        ),
        ({"ports": [{"protocol": "UDP", "port": "http"}]}, []),
    ],
)
def test_ingress_rules(rule, expected):
    assert entering(rule) == expected
