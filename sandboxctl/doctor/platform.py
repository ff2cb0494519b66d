"""Checks of what the cluster's version and its network plugin do differently."""

import collections
import re
from collections.abc import AsyncIterator

from api import Client, ConfigMap, Key, Pod, Sandbox
from api.sandboxes import names
from api.version import KUBERNETES_MINORS
from controller.platform import AWS_NETWORK_POLICY_GROUP, CILIUM_GROUP, api_groups
from controller.podsecurity.pod_names import prefix_of
from sandboxctl.doctor.findings import Checks, Finding

_VERSION, _POD_NAMES, _CILIUM = "Kubernetes", "Pod names", "Cilium's labels"
_CILIUM_CONFIG = Key("kube-system", "cilium-config")
# NetworkPolicies select by these.
_SELECTED_LABELS = ("app", names.POLICY, names.PEER_NAME, names.DNS_RULES, names.TEMPLATE_HASH)
# Each of these costs Cilium an identity for every sandbox, and no NetworkPolicy of ours uses it.
_UNIQUE_LABELS = (names.NAME_HASH, names.SANDBOX_UID, names.CLAIM_UID)
_MOST_NAMED = 4


def platform_checks(client: Client) -> Checks:
    return {_VERSION: _check_version(client), "Network plugin": _check_plugin(client)}


async def _check_version(client: Client) -> AsyncIterator[Finding]:
    version = (await client.request("GET", "/version"))["gitVersion"]
    minor, oldest, newest = int(version.split(".")[1]), KUBERNETES_MINORS[0], KUBERNETES_MINORS[-1]
    if minor < oldest:
        yield Finding(_VERSION, "failed", f"{version} is too old", f"Use 1.{oldest} or later.")
    elif minor > newest:
        yield Finding(_VERSION, "note", f"{version} is newer than 1.{newest}, the last one tested")
    else:
        yield Finding(_VERSION, "ok", version)


async def _check_plugin(client: Client) -> AsyncIterator[Finding]:
    groups = await api_groups(client)
    if AWS_NETWORK_POLICY_GROUP in groups:
        yield _pod_names_finding(await client.list(Pod))
    if CILIUM_GROUP in groups and (config := await client.find(ConfigMap, _CILIUM_CONFIG)):
        yield _cilium_finding(config.data.get("labels", "").split())


def _pod_names_finding(pods: list[Pod]) -> Finding:
    alike = collections.Counter((pod.namespace, prefix_of(pod.name)) for pod in pods)
    sharing = [
        str(pod.key)
        for pod in pods
        if pod.controller_key(Sandbox) and alike[pod.namespace, prefix_of(pod.name)] > 1
    ]
    if not sharing:
        return Finding(_POD_NAMES, "ok", "no sandbox's pod shares a firewall with another pod")
    more = f" and {len(sharing) - _MOST_NAMED} more" if len(sharing) > _MOST_NAMED else ""
    return Finding(
        _POD_NAMES,
        "failed",
        f"on one node, AWS's agent would give {', '.join(sharing[:_MOST_NAMED])}{more} the rules of"
        " other pods whose names agree up to the last dash",
        "Suspend and resume each. If its name stays, set --unique-pod-prefixes and restart first.",
    )


def _cilium_finding(patterns: list[str]) -> Finding:
    where = f'"labels" in the ConfigMap {_CILIUM_CONFIG}'
    try:
        ignored = [label for label in _SELECTED_LABELS if not _cilium_keeps(label, patterns)]
        costly = [f"!{label}" for label in _UNIQUE_LABELS if _cilium_keeps(label, patterns)]
    except re.error as error:
        return Finding(_CILIUM, "note", f"cannot read {where}: {error}")
    if ignored:
        detail = f"it ignores {', '.join(ignored)}, by which NetworkPolicies select pods"
        return Finding(_CILIUM, "failed", detail, f"Have {where} keep them.")
    if costly:
        detail = "each sandbox costs it an identity, of which a cluster has about 65,000"
        return Finding(_CILIUM, "note", detail, f"Add to {where}: {' '.join(costly)}")
    return Finding(_CILIUM, "ok", "it keeps those that policies need, and none for each sandbox")


def _cilium_keeps(label: str, patterns: list[str]) -> bool:
    """The longest matching prefix decides. With no match, any inclusive pattern drops the label."""
    longest = {True: 0, False: 0}
    written = [pattern.removeprefix("k8s:") for pattern in patterns]
    for pattern in written:
        if found := re.match(pattern.removeprefix("!"), label):
            keeps = not pattern.startswith("!")
            longest[keeps] = max(longest[keeps], found.end())
    only_exclusions = all(pattern.startswith("!") for pattern in written)
    return longest[True] > longest[False] or (only_exclusions and not longest[False])
