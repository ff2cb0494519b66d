"""What the objects of the controller, the router and the gateway have in common."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from api.mergepatch import merge
from api.model import Json
from api.sandboxes.images import pull_secret_field
from api.sandboxes.mesh import NO_MESH_ANNOTATIONS, NO_MESH_LABELS
from dataplane import ports
from dataplane.proxy.server import DRAIN_HOURS

RBAC = "rbac.authorization.k8s.io"
PART_OF = {"app.kubernetes.io/part-of": "agent-sandbox-py"}
GRACE_SECONDS = 40  # 30 to finish the reconciles in progress, and time to hand over

_PROXY_POD = {"spec": {"terminationGracePeriodSeconds": DRAIN_HOURS * 3600 + GRACE_SECONDS}}
_PROXY_RESOURCES = {"requests": {"cpu": "100m", "memory": "128Mi"}, "limits": {"memory": "1Gi"}}


def manifest(api_version: str, kind: str, metadata: Json, **body: object) -> Json:
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


class Program(NamedTuple):
    """One program's objects. An uninstall must remove the workload before the RBAC."""

    rbac: list[Json]
    workload: list[Json]


@dataclass(frozen=True)
class Component:
    """Builds one program's objects, with the names, labels and hardening that all of ours share."""

    name: str
    namespace: str
    image: str
    namespaced: bool
    pull_secrets: tuple[str, ...] = ()
    more_labels: Mapping[str, str] = field(default_factory=dict)
    """For its objects, but not for its pods."""

    @property
    def selector(self) -> dict[str, str]:
        return {"app": self.name}

    @property
    def role_kind(self) -> str:
        return "Role" if self.namespaced else "ClusterRole"

    @property
    def scope_flags(self) -> list[str]:
        return [f"--namespace={self.namespace}"] if self.namespaced else []

    def manifest(self, api_version: str, kind: str, suffix: str = "", **body: object) -> Json:
        where = {} if kind.startswith("Cluster") else {"namespace": self.namespace}
        labels = {**self.selector, **self.more_labels}
        metadata = {"name": self.name + suffix, **where, "labels": labels}
        return manifest(api_version, kind, metadata, **body)

    def account(self, rules: list[Json]) -> list[Json]:
        """Its ServiceAccount, with these rules in every namespace that it serves."""
        return [self.manifest("v1", "ServiceAccount"), *self.role(self.role_kind, "", rules)]

    def role(self, kind: str, suffix: str, rules: list[Json]) -> list[Json]:
        """A Role or ClusterRole, bound to its account."""
        role = self.manifest(f"{RBAC}/v1", kind, suffix, rules=rules)
        return [role, self.binding(kind, suffix, self.name + suffix)]

    def binding(self, kind: str, suffix: str, role: str) -> Json:
        account = {"kind": "ServiceAccount", "name": self.name, "namespace": self.namespace}
        reference = {"apiGroup": RBAC, "kind": kind, "name": role}
        return self.manifest(
            f"{RBAC}/v1", f"{kind}Binding", suffix, roleRef=reference, subjects=[account]
        )

    def deployment(self, container: Json, *volumes: Json) -> Json:
        spec = {
            "replicas": 2,
            "selector": {"matchLabels": self.selector},
            "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "template": {
                # The proxies judge a caller by its address, which a mesh would hide. Consul's
                # sidecar even calls from 127.0.0.1, as a port-forward does.
                "metadata": {
                    "labels": self.selector | NO_MESH_LABELS,
                    "annotations": dict(NO_MESH_ANNOTATIONS),
                },
                "spec": self._pod(container, *volumes),
            },
        }
        return self.manifest("apps/v1", "Deployment", spec=spec)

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

    def disruption_budget(self) -> Json:
        spec = {"selector": {"matchLabels": self.selector}, "maxUnavailable": 1}
        return self.manifest("policy/v1", "PodDisruptionBudget", spec=spec)

    def _pod(self, container: Json, *volumes: Json) -> Json:
        spread = {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": self.selector},
        }
        hardened = {
            "name": self.name,
            **container,
            "startupProbe": _probe("/healthz", periodSeconds=1, failureThreshold=120),
            "livenessProbe": _probe("/healthz", periodSeconds=10, failureThreshold=6),
            "readinessProbe": _probe("/readyz", periodSeconds=2),
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            },
        }
        return {
            "serviceAccountName": self.name,
            "terminationGracePeriodSeconds": GRACE_SECONDS,
            # No user: the image has one, and OpenShift refuses any that it has not chosen.
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
            "topologySpreadConstraints": [spread],
            "containers": [hardened],
            **({"volumes": list(volumes)} if volumes else {}),
            **pull_secret_field(self.pull_secrets),
        }


def _probe(path: str, **timing: int) -> Json:
    return {"httpGet": {"path": path, "port": "healthz"}, "timeoutSeconds": 5, **timing}
