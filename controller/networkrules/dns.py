"""How a pod resolves its peers' names without the cluster's DNS, which would carry data out.

It asks `sandbox-dns`, which forwards a question only for a pod that may ask the cluster's DNS.
A pod's servers are fixed when it is created, and its network rules are not.
"""

from collections.abc import Callable

from api import Key, NetworkPolicy, Pod, SandboxPolicy, Selector, Service
from api.model import Json
from api.sandboxes import names
from api.sandboxes.policy import SANDBOX_DNS
from controller import Manager, child_of
from controller.networkrules.network_policy import cluster_dns_rules
from controller.settings import Settings
from informers import Change, Scope

_NDOTS = {"name": "ndots", "value": "5"}  # as the kubelet sets it


def follow_sandbox_dns(manager: Manager, namespace: str) -> Callable[[], str]:
    """Returns what gives the address of its Service, or "" while there is none."""
    scope = Scope(namespace, Selector.of({"app": SANDBOX_DNS}))
    services = manager.informers.informer(Service, scope)

    def address() -> str:
        service = services.store.get(Key(namespace, SANDBOX_DNS))
        return service.spec.cluster_ip if service and service.spec.cluster_ip != "None" else ""

    def update_statuses(change: Change[Service]) -> None:
        if manager.working.is_set() and not (change.old and change.new):
            manager.enqueue(SandboxPolicy, [each.key for each in manager.cache.list(SandboxPolicy)])

    services.subscribe(update_statuses)
    return address


def use_sandbox_dns(spec: Json, policy: SandboxPolicy, settings: Settings) -> None:
    """Changes `spec` in place, unless it names servers of its own."""
    address, config = settings.sandbox_dns_address(), spec.get("dnsConfig") or {}
    own_choice = config.get("nameservers") or spec.get("dnsPolicy") in ("Default", "None")
    if not address or own_choice or policy.spec.egress:
        return
    # Where the cluster's DNS is open, that stays first. Ours responds once an edit has closed it.
    spec["dnsConfig"] = config = config | {"nameservers": [address]}
    if not policy.spec.may_use_dns:
        domain, options = settings.cluster_domain, config.get("options") or []
        searches = [f"{policy.namespace}.svc.{domain}", f"svc.{domain}", domain]
        spec["dnsPolicy"] = "None"
        config["searches"] = [*dict.fromkeys([*searches, *(config.get("searches") or ())])]
        if not any(option.get("name") == _NDOTS["name"] for option in options):
            config["options"] = [*options, _NDOTS]


def predates_sandbox_dns(pod: Pod) -> bool:
    """Whether an earlier release put it under a policy, so that a peer opens the cluster's DNS."""
    under_policy = names.POLICY in pod.labels and names.CONFINEMENT in pod.annotations
    return under_policy and names.DNS_RULES not in pod.labels


def older_pods_policy(policy: SandboxPolicy, settings: Settings) -> NetworkPolicy:
    """Pods that an earlier release started know only the cluster's DNS, and keep it."""
    selector = {
        "matchLabels": {names.POLICY: policy.name},
        "matchExpressions": [{"key": names.DNS_RULES, "operator": "DoesNotExist"}],
    }
    spec = {
        "podSelector": selector,
        "policyTypes": ["Egress"],
        "egress": cluster_dns_rules(settings),
    }
    metadata = child_of(policy, f"{policy.name}-older-pods-dns")
    owner = metadata.owner_references[0].replace(block_owner_deletion=False)  # needs no more rights
    return NetworkPolicy(metadata=metadata.replace(owner_references=(owner,)), spec=spec)
