"""The router's objects. The SDKs and the default NetworkPolicy look for these very names."""

from dataclasses import dataclass

from api.model import Json
from api.rbac import rbac_rules
from dataplane import ports
from dataplane.activity import ACTIVITY_PERMISSIONS
from dataplane.router.resolver import PERMISSIONS
from dataplane.router.settings import DEFAULT_AUTHZ_MODE
from sandboxctl.install.components import PART_OF, Component, proxy_container

ROUTER = "sandbox-router"
SECRET_KEY = "key"  # in the Secret that is named like the router
SERVICE = f"{ROUTER}-svc"

_SECRET_FOLDER = "/etc/sandbox-router"

AUTH_FLAGS = {
    DEFAULT_AUTHZ_MODE: [],
    "tokenreview": ["--authz-mode=tokenreview"],
    "scoped-token": [
        "--authz-mode=scoped-token",
        f"--authz-key-file={_SECRET_FOLDER}/{SECRET_KEY}",
    ],
    "allow-all": ["--authz-mode=allow-all"],
}


def router_rules() -> list[Json]:
    return rbac_rules([*PERMISSIONS, *ACTIVITY_PERMISSIONS])


@dataclass(frozen=True)
class RouterInstall:
    namespace: str
    image: str
    namespaced: bool
    auth: str
    more_flags: tuple[str, ...] = ()

    @property
    def _component(self) -> Component:
        # The original's router has the same names, and is not ours to delete.
        return Component(ROUTER, self.namespace, PART_OF)

    def rbac(self) -> list[Json]:
        component = self._component
        objects = [
            component.manifest("v1", "ServiceAccount"),
            *component.role("Role" if self.namespaced else "ClusterRole", "", router_rules()),
        ]
        # A namespace's administrator cannot bind this, and port-forwards work without it.
        if self.auth == "tokenreview" or (self.auth == DEFAULT_AUTHZ_MODE and not self.namespaced):
            suffix = f"-reviews-{self.namespace}"
            objects.append(component.binding("ClusterRole", suffix, "system:auth-delegator"))
        return objects

    def workload(self) -> list[Json]:
        component = self._component
        secret = {"name": "secret", "secret": {"secretName": ROUTER, "optional": True}}
        service = {
            "type": "ClusterIP",
            "selector": component.selector,
            "ports": [{"name": "proxy", "port": ports.ROUTER, "targetPort": "proxy"}],
        }
        return [
            component.proxy_deployment(self._container(), secret),
            component.manifest("v1", "Service", "-svc", spec=service),
            component.disruption_budget(),
        ]

    def _container(self) -> Json:
        scope = [f"--namespace={self.namespace}"] if self.namespaced else []
        flags = ["--proxy-timeout=1h", *scope, *AUTH_FLAGS[self.auth], *self.more_flags]
        mount = {"name": "secret", "mountPath": _SECRET_FOLDER, "readOnly": True}
        return proxy_container(ROUTER, self.image, flags, ports.ROUTER) | {"volumeMounts": [mount]}
