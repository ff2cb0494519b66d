"""The objects of sandbox-dns, which resolves the names of peers."""

from dataclasses import dataclass

from api.model import Json
from api.rbac import rbac_rules
from api.sandboxes.policy import SANDBOX_DNS, SANDBOX_DNS_PORT
from dataplane.dns.main import PERMISSIONS
from sandboxctl.install.components import Component, proxy_container

_PROTOCOLS = {"dns": "UDP", "dns-tcp": "TCP"}


def dns_rules() -> list[Json]:
    return rbac_rules(PERMISSIONS)


@dataclass(frozen=True)
class DnsInstall:
    namespace: str
    image: str
    namespaced: bool

    @property
    def _component(self) -> Component:
        return Component(SANDBOX_DNS, self.namespace)

    def rbac(self) -> list[Json]:
        kind = "Role" if self.namespaced else "ClusterRole"
        account = self._component.manifest("v1", "ServiceAccount")
        return [account, *self._component.role(kind, "", dns_rules())]

    def workload(self) -> list[Json]:
        component = self._component
        ports = [{"name": name, "protocol": protocol} for name, protocol in _PROTOCOLS.items()]
        service = {
            "type": "ClusterIP",
            "selector": component.selector,
            "ports": [{**port, "port": 53, "targetPort": port["name"]} for port in ports],
        }
        scope = [f"--namespace={self.namespace}"] if self.namespaced else []
        container = proxy_container(SANDBOX_DNS, self.image, scope, SANDBOX_DNS_PORT)
        container["ports"][:1] = [{**port, "containerPort": SANDBOX_DNS_PORT} for port in ports]
        return [
            component.manifest("v1", "Service", spec=service),
            component.proxy_deployment(container),
            component.disruption_budget(),
        ]
