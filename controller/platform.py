"""What this cluster does differently from plain Kubernetes, and how to find that out."""

import contextlib
import ipaddress
import re
from dataclasses import dataclass
from pathlib import Path

import structlog

from api import ApiError, Client, ObjectMeta, Pod
from api.client.kubeconfig import own_namespace
from api.quantities import parse_quantity

# API groups that give a platform away.
AWS_NETWORK_POLICY_GROUP = "networking.k8s.aws"
OPENSHIFT_GROUP = "security.openshift.io"
CILIUM_GROUP = "cilium.io"

_RESOLV_CONF = Path("/etc/resolv.conf")
_REQUESTS = {"cpu": "100m", "ephemeral-storage": "16Mi"}
_LIMITS = {"cpu": "1", "ephemeral-storage": "1Gi"}


@dataclass(frozen=True)
class Platform:
    """The defaults describe plain Kubernetes."""

    shares_rules_by_name: bool = False
    """AWS's policy agent adds up the rules of pods whose names agree up to the last dash."""
    openshift: bool = False
    """Admission gives each pod a user of its namespace's range, and refuses any other."""
    lowered_limits: tuple[str, ...] = ()
    """The resources whose limit admission lowers to the request, as GKE Autopilot does."""
    name_servers: tuple[str, ...] = ()
    """The addresses that pods are told to ask, as CIDRs."""


async def api_groups(client: Client) -> set[str]:
    return {group["name"] for group in (await client.request("GET", "/apis"))["groups"]}


def own_name_servers() -> tuple[str, ...]:
    """A pod is told the same ones as every other pod. Outside a pod they say nothing."""
    text = _RESOLV_CONF.read_text() if own_namespace() else ""
    found = []
    for written in re.findall(r"^nameserver\s+(\S+)", text, re.MULTILINE):
        with contextlib.suppress(ValueError):
            if not (network := ipaddress.ip_network(written)).is_loopback:
                found.append(str(network))
    return tuple(found)


async def lowered_limits(client: Client, namespace: str, image: str) -> tuple[str, ...]:
    """By a dry run of a pod whose limits are above its requests."""
    memory = {"memory": "128Mi"}
    container = {
        "name": "sandbox",
        "image": image,
        "resources": {"requests": _REQUESTS | memory, "limits": _LIMITS | memory},
        "securityContext": {
            "runAsNonRoot": True,
            "allowPrivilegeEscalation": False,
            "capabilities": {"drop": ["ALL"]},
            "seccompProfile": {"type": "RuntimeDefault"},
        },
    }
    pod = Pod(metadata=ObjectMeta(generate_name="limits-check-", namespace=namespace))
    try:
        admitted = await client.dry_run(pod, extra={"spec": {"containers": [container]}})
    except ApiError as error:  # a broken webhook must not keep the controller from starting
        structlog.get_logger().info("cannot tell whether admission lowers limits", cause=str(error))
        return ()
    [own] = [each for each in admitted["spec"]["containers"] if each["name"] == container["name"]]
    limits = own["resources"].get("limits", {})
    return tuple(
        name
        for name, asked in _LIMITS.items()
        if parse_quantity(limits.get(name, asked)) < parse_quantity(asked)
    )
