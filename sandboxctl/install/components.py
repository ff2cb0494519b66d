"""What the objects of the controller, the router and the gateway have in common."""

from dataclasses import dataclass
from typing import NamedTuple

from api.mergepatch import merge
from api.model import Json
from api.sandboxes.images import pull_secret_field
from api.sandboxes.mesh import NO_MESH_ANNOTATIONS, NO_MESH_LABELS
from controller.operator import component
from controller.operator.component import GRACE_SECONDS
from dataplane import ports
from dataplane.proxy.server import DRAIN_HOURS

PART_OF = {"app.kubernetes.io/part-of": "agent-sandbox-py"}

_PROXY_POD = {"spec": {"terminationGracePeriodSeconds": DRAIN_HOURS * 3600 + GRACE_SECONDS}}
_PROXY_RESOURCES = {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}}


class Program(NamedTuple):
    """One program's objects. An uninstall must remove the workload before the RBAC."""

    rbac: list[Json]
    workload: list[Json]


@dataclass(frozen=True)
class Component(component.Component):
    """One of our own programs."""

    pull_secrets: tuple[str, ...] = ()

    def proxy_container(self, flags: list[str], port: int) -> Json:
        named = {"proxy": port, "healthz": ports.PROBES, "metrics": ports.METRICS}
        return {
            "image": self.image,
            "command": [self.name],
            "args": flags,
            "ports": [{"name": name, "containerPort": number} for name, number in named.items()],
            "resources": _PROXY_RESOURCES,
        }

    def proxy_workload(
        self, container: Json, service_ports: list[Json], *volumes: Json, suffix: str = ""
    ) -> list[Json]:
        service = {"type": "ClusterIP", "selector": self.selector, "ports": service_ports}
        return [
            self.manifest("v1", "Service", suffix, spec=service),
            merge(self.deployment(container, *volumes), {"spec": {"template": _PROXY_POD}}),
            self.disruption_budget(),
        ]

    def _pod_metadata(self) -> Json:
        # The proxies judge a caller by its address, which a mesh would hide. Consul's sidecar even
        # calls from 127.0.0.1, as a port-forward does.
        return {"labels": self.selector | NO_MESH_LABELS, "annotations": dict(NO_MESH_ANNOTATIONS)}

    def _pod(self, container: Json, *volumes: Json) -> Json:
        return super()._pod(container, *volumes) | pull_secret_field(self.pull_secrets)
