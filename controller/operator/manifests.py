"""The objects that install an operator. Its RBAC comes from what its controllers declare."""

from collections.abc import Mapping, Sequence

from api.core import Secret
from api.mergepatch import merge
from api.model import Json
from api.rbac import Permission, rbac_rules
from api.resource import Resource
from controller.operator.component import Component, restricted_namespace
from controller.runtime import namespaced_managers
from controller.runtime.coordination import lease_permissions
from controller.runtime.leader_election import Election
from controller.runtime.manager import Manager
from controller.runtime.webhooks.server import CONVERSION_PATH, WebhookOptions, conversion_to

_PORTS = {"metrics": 8080, "healthz": 8081}
_WEBHOOK_PORT = 9443
_NAMESPACE_LABEL = "kubernetes.io/metadata.name"
_NEEDED_TO_RUN = {f"{g}.k8s.io" for g in ("coordination", "discovery", "rbac.authorization")}
# Until the Service has stopped sending requests to a pod that is going.
_BEFORE_STOPPING = {"preStop": {"sleep": {"seconds": 5}}}


class Manifests:
    """With `namespaced`, the operator serves only its own namespace, which must exist."""

    def __init__(
        self,
        name: str,
        namespace: str,
        image: str,
        namespaced: bool,
        manager: Manager,
        definitions: Sequence[Json],
    ) -> None:
        self._component = Component(name, namespace, image, namespaced)
        self._permissions = manager.permissions()
        self._webhooks = manager.webhooks
        self._definitions = definitions
        self._options = WebhookOptions(name, namespace)

    def of(self, command: str, env: Mapping[str, str], *, sharding: bool) -> list[Json]:
        if command != "manifests":
            return self._crds() if command == "crds" else self._rbac()
        component = self._component
        # A namespace that someone names may hold other pods, and must not go with the operator.
        its_own = component.namespace == f"{component.name}-system" and not component.namespaced
        namespace = [restricted_namespace(component.namespace)] if its_own else []
        configurations = self._webhooks.configurations(
            self._options.configuration, self._reach, self._namespaces_of
        )
        return [
            *self._crds(),
            *namespace,
            *self._rbac(),
            *configurations,
            *self._workload(env, sharding),
        ]

    def _crds(self) -> list[Json]:
        conversion = {"conversion": conversion_to(self._reach(CONVERSION_PATH))}
        return [
            crd | {"spec": crd["spec"] | conversion}
            if crd["metadata"]["name"] in self._webhooks.converted_crds
            else crd
            for crd in self._definitions
        ]

    def _rbac(self) -> list[Json]:
        component, webhooks = self._component, self._webhooks
        at_home = rbac_rules(lease_permissions(Election(component.name), sharding=True))
        if webhooks:
            own = Permission(Secret, "get", "patch", names=[self._options.secret])
            at_home += rbac_rules([Permission(Secret, "create"), own])
        everywhere = rbac_rules(
            self._permissions, namespaced=False if component.namespaced else None
        )
        if component.namespaced:
            at_home += rbac_rules(self._permissions, namespaced=True)
        else:
            everywhere += rbac_rules([namespaced_managers.PERMISSION])
        if kinds := [f"{kind.lower()}s" for kind in webhooks.configuration_kinds]:
            names = [self._options.configuration]
            everywhere.append(_to_publish("admissionregistration.k8s.io", kinds, names))
        if crds := webhooks.converted_crds:
            everywhere.append(
                _to_publish("apiextensions.k8s.io", ["customresourcedefinitions"], crds)
            )
        suffix = f"-{component.namespace}" if component.namespaced else ""
        return [
            component.manifest("v1", "ServiceAccount"),
            *component.role("Role", "", at_home),
            *(component.role("ClusterRole", suffix, everywhere) if everywhere else []),
        ]

    def _workload(self, env: Mapping[str, str], sharding: bool) -> list[Json]:
        component = self._component
        ports = _PORTS | ({"webhook": _WEBHOOK_PORT} if self._webhooks else {})
        container: Json = {
            "image": component.image,
            "args": component.scope_flags + (["--sharding=true"] if sharding else []),
            "env": [{"name": k, "value": v.replace("$", "$$")} for k, v in env.items()],
            "ports": [{"name": name, "containerPort": port} for name, port in ports.items()],
            # No CPU limit: a throttled leader may lose its Lease.
            "resources": {
                "requests": {"cpu": "50m", "memory": "128Mi"},
                "limits": {"memory": "1Gi"},
            },
            "volumeMounts": [{"name": "tmp", "mountPath": "/tmp"}],
        }
        served = [{"name": "metrics", "port": _PORTS["metrics"], "targetPort": "metrics"}]
        settling: Json = {}
        if self._webhooks:
            settling = {"minReadySeconds": 3}  # or a rollout ends before the Service routes to it
            container["lifecycle"] = _BEFORE_STOPPING
            served.append({"name": "webhook", "port": 443, "targetPort": "webhook"})
        return [
            component.manifest(
                "v1", "Service", spec={"selector": component.selector, "ports": served}
            ),
            merge(
                component.deployment(container, {"name": "tmp", "emptyDir": {}}), {"spec": settling}
            ),
            component.disruption_budget(),
        ]

    def _reach(self, path: str) -> Json:
        service = {"name": self._options.name, "namespace": self._options.namespace, "path": path}
        return {"service": service}

    def _namespaces_of(self, kind: type[Resource]) -> Json:
        home = self._component.namespace
        if self._component.namespaced:
            return {"matchLabels": {_NAMESPACE_LABEL: home}}
        if "." in kind.info.group and kind.info.group not in _NEEDED_TO_RUN:
            return {}
        # Or, once the operator was down, neither its pods nor the cluster's could start again.
        apart = {"key": _NAMESPACE_LABEL, "operator": "NotIn", "values": [home, "kube-system"]}
        return {"matchExpressions": [apart]}


def _to_publish(group: str, resources: list[str], names: list[str]) -> Json:
    """The right to put its certificate authority in these objects."""
    return {
        "apiGroups": [group],
        "resources": resources,
        "verbs": ["get", "patch"],
        "resourceNames": names,
    }
