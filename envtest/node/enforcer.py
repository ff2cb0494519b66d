"""Enforce NetworkPolicy on the real node: one controller, which rewrites one nftables table."""

from collections.abc import Iterable
from pathlib import Path

from api import Key, Namespace, NetworkPolicy, Resource
from controller import Cache, Context, Controller, Watch
from envtest.commands import run
from envtest.node.firewall import Firewall, NetworkedPod, Plugin, endpoints_of
from envtest.node.plan import NODE_NAME

# "false" on the Node makes it a cluster whose network plugin ignores NetworkPolicy.
ENFORCE_ANNOTATION = "sandbox.k8s.io/enforce-network-policy"
# "aws" or "cilium" makes it behave as that network plugin does.
PLUGIN_ANNOTATION = "sandbox.k8s.io/network-plugin"
DNS_ANNOTATION = "sandbox.k8s.io/dns-app"


class Node(Resource, group="", version="v1", namespaced=False):
    pass


class Enforcer:
    def __init__(self, nft: Path) -> None:
        self._nft = nft
        self._loaded = ""

    def controller(self) -> Controller[Node]:
        watches = [Watch(kind, _this_node) for kind in (NetworkedPod, NetworkPolicy, Namespace)]
        return Controller(Node, self._reconcile, name="enforcer", watches=watches, workers=1)

    async def close_everything(self) -> None:
        """Before any pod starts."""
        await self._load(Firewall((), (), {}))

    async def _reconcile(self, node: Node, ctx: Context) -> None:
        namespaces = {each.name: each.labels for each in ctx.cache.list(Namespace)}
        endpoints = endpoints_of(ctx.cache.list(NetworkedPod))
        enforcing = node.annotations.get(ENFORCE_ANNOTATION) != "false"
        policies = ctx.cache.list(NetworkPolicy) if enforcing else []
        like = node.annotations.get(PLUGIN_ANNOTATION)
        dns_app = node.annotations.get(DNS_ANNOTATION, Plugin().dns_app)
        plugin = Plugin(like == "aws", like == "cilium", dns_app)
        await self._load(Firewall(endpoints, policies, namespaces, plugin))

    async def _load(self, firewall: Firewall) -> None:
        if (ruleset := firewall.ruleset()) != self._loaded:
            await run(self._nft, "--file", "/dev/stdin", stdin=ruleset)
            self._loaded = ruleset


def _this_node(obj: Resource, cache: Cache) -> Iterable[Key]:
    return (Key("", NODE_NAME),)
