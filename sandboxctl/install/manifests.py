"""The one source of the install. config/ is generated from it; the chart is tested against it."""

from dataclasses import dataclass

from api import crd_for
from api.model import Json
from api.sandboxes import KINDS
from api.version import VERSION
from controller import Manager, Settings, add_sandbox_controllers
from controller.runtime.manager import LEASE_PERMISSION
from controller.runtime.permissions import rbac_rules

NAME = "agent-sandbox-controller"
NAMESPACE = "agent-sandbox-system"
IMAGE = f"localhost/agent-sandbox-py:{VERSION}"
USER = 65532
LABELS = {"app": NAME}

_RBAC = "rbac.authorization.k8s.io"


def crds() -> list[Json]:
    return [crd_for(kind) for kind in KINDS]


def role_rules() -> dict[str, list[Json]]:
    """By role name suffix, from what the reconcilers declare."""
    core, everything = _rules(extensions=False), _rules(extensions=True)
    return {
        "": core,
        "-extensions": [rule for rule in everything if rule not in core],
        "-leader-election": rbac_rules([LEASE_PERMISSION]),
    }


def _rules(extensions: bool) -> list[Json]:
    manager = Manager()  # never run, so it reads no kubeconfig
    add_sandbox_controllers(manager, Settings(extensions=extensions))
    return rbac_rules(manager.permissions())


@dataclass(frozen=True)
class Install:
    namespace: str = NAMESPACE
    image: str = IMAGE
    namespaced: bool = False
    """Serve only `namespace`, with Roles alone. The namespace and the CRDs must exist."""

    def everything(self) -> list[Json]:
        shared = [] if self.namespaced else [*crds(), self.own_namespace()]
        return [*shared, *self.rbac(), *self.workload()]

    def own_namespace(self) -> Json:
        level = {f"pod-security.kubernetes.io/{mode}": "restricted" for mode in ("enforce", "warn")}
        return {
            "apiVersion": "v1",
            "kind": "Namespace",
            "metadata": {"name": self.namespace, "labels": level},
        }

    def rbac(self) -> list[Json]:
        objects = [self._object("v1", "ServiceAccount")]
        account = {"kind": "ServiceAccount", "name": NAME, "namespace": self.namespace}
        for suffix, rules in role_rules().items():
            kind = "Role" if self.namespaced or suffix == "-leader-election" else "ClusterRole"
            role = {"apiGroup": _RBAC, "kind": kind, "name": NAME + suffix}
            objects += [
                self._object(f"{_RBAC}/v1", kind, suffix, rules=rules),
                self._object(
                    f"{_RBAC}/v1", f"{kind}Binding", suffix, roleRef=role, subjects=[account]
                ),
            ]
        return objects

    def workload(self) -> list[Json]:
        selector = {"matchLabels": LABELS}
        deployment = {
            "replicas": 2,
            "selector": selector,
            "strategy": {"rollingUpdate": {"maxSurge": 1, "maxUnavailable": 0}},
            "template": {"metadata": {"labels": LABELS}, "spec": self._pod()},
        }
        service = {
            "selector": LABELS,
            "ports": [{"name": "metrics", "port": 8080, "targetPort": "metrics"}],
        }
        budget = {"selector": selector, "maxUnavailable": 1}
        return [
            self._object("apps/v1", "Deployment", spec=deployment),
            self._object("v1", "Service", spec=service),
            self._object("policy/v1", "PodDisruptionBudget", spec=budget),
        ]

    def _pod(self) -> Json:
        spread = {
            "maxSkew": 1,
            "topologyKey": "kubernetes.io/hostname",
            "whenUnsatisfiable": "ScheduleAnyway",
            "labelSelector": {"matchLabels": LABELS},
        }
        return {
            "serviceAccountName": NAME,
            "terminationGracePeriodSeconds": 40,  # 30 to drain, and time to release the Lease
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": USER,
                "runAsGroup": USER,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
            "topologySpreadConstraints": [spread],
            "containers": [self._container()],
            "volumes": [
                {"name": "config", "configMap": {"name": "agent-sandbox-config", "optional": True}}
            ],
        }

    def _container(self) -> Json:
        scope = [f"--namespace={self.namespace}"] if self.namespaced else []
        return {
            "name": NAME,
            "image": self.image,
            "args": ["--leader-elect=true", "--extensions", *scope],
            "ports": [
                {"name": "metrics", "containerPort": 8080},
                {"name": "healthz", "containerPort": 8081},
            ],
            "startupProbe": _probe("/healthz", periodSeconds=1, failureThreshold=120),
            "livenessProbe": _probe("/healthz", periodSeconds=10, failureThreshold=6),
            "readinessProbe": _probe("/readyz", periodSeconds=2),
            # No CPU limit: a throttled leader answers claims late, and may lose its Lease.
            "resources": {
                "requests": {"cpu": "100m", "memory": "256Mi"},
                "limits": {"memory": "1Gi"},
            },
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "readOnlyRootFilesystem": True,
                "capabilities": {"drop": ["ALL"]},
            },
            "volumeMounts": [
                {"name": "config", "mountPath": "/etc/sandbox-config", "readOnly": True}
            ],
        }

    def _object(self, api_version: str, kind: str, suffix: str = "", **body: object) -> Json:
        where = {} if kind.startswith("Cluster") else {"namespace": self.namespace}
        metadata = {"name": NAME + suffix, **where, "labels": LABELS}
        return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **body}


def _probe(path: str, **timing: int) -> Json:
    return {"httpGet": {"path": path, "port": "healthz"}, "timeoutSeconds": 5, **timing}
