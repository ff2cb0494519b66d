"""Builds the objects that run one program in a cluster."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from api.model import Json

RBAC = "rbac.authorization.k8s.io"
GRACE_SECONDS = 40  # 30 to finish the reconciles in progress, and time to hand over


def manifest(api_version: str, kind: str, metadata: Json, **body: object) -> Json:
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def restricted_namespace(name: str) -> Json:
    level = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
    return manifest("v1", "Namespace", {"name": name, "labels": level})


@dataclass(frozen=True)
class Component:
    """One program's account, roles and Deployment, with their names, labels and hardening."""

    name: str
    namespace: str
    image: str
    namespaced: bool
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
            "template": {"metadata": self._pod_metadata(), "spec": self._pod(container, *volumes)},
        }
        return self.manifest("apps/v1", "Deployment", spec=spec)

    def disruption_budget(self) -> Json:
        spec = {"selector": {"matchLabels": self.selector}, "maxUnavailable": 1}
        return self.manifest("policy/v1", "PodDisruptionBudget", spec=spec)

    def _pod_metadata(self) -> Json:
        return {"labels": self.selector}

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
        }


def _probe(path: str, **timing: int) -> Json:
    return {"httpGet": {"path": path, "port": "healthz"}, "timeoutSeconds": 5, **timing}
