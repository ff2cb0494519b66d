"""The egress gateway's objects."""

from dataclasses import dataclass

from api.model import Json
from api.sandboxes.egress import GATEWAY, GATEWAY_PORT
from controller.runtime.permissions import rbac_rules
from dataplane.egress.credentials import GUARD_KINDS
from dataplane.egress.server import AT_HOME, Gateway
from dataplane.egress.settings import read_settings
from sandboxctl.install.components import Component, proxy_container
from sandboxctl.install.credential_guard import DELEGATE_RULE


def egress_rules() -> dict[str, list[Json]]:
    """Where it watches, in its own namespace, and on kinds that have no namespace."""
    rules = rbac_rules(Gateway(read_settings({})).permissions())  # never run
    guard = [rule for rule in rules if rule["apiGroups"] == [GUARD_KINDS[0].info.group]]
    watching = [rule for rule in rules if rule not in guard]
    return {
        "watching": watching,
        "home": rbac_rules(AT_HOME),
        "guard": guard,
        "delegate": [DELEGATE_RULE],
    }


@dataclass(frozen=True)
class EgressInstall:
    controller: Component
    image: str
    namespaced: bool
    more_flags: tuple[str, ...] = ()

    @property
    def _component(self) -> Component:
        return Component(GATEWAY, self.controller.namespace)

    def rbac(self) -> list[Json]:
        component, rules = self._component, egress_rules()
        wide = "Role" if self.namespaced else "ClusterRole"
        return [
            component.manifest("v1", "ServiceAccount"),
            *component.role(wide, "", rules["watching"]),
            *component.role("Role", "-home", rules["home"]),
            *component.role("ClusterRole", f"-guard-{component.namespace}", rules["guard"]),
            *self.controller.role(wide, "-credentials", rules["delegate"]),
        ]

    def workload(self) -> list[Json]:
        component = self._component
        service = {
            "type": "ClusterIP",
            "selector": component.selector,
            "ports": [{"name": "proxy", "port": GATEWAY_PORT, "targetPort": "proxy"}],
        }
        scope = [f"--namespace={component.namespace}"] if self.namespaced else []
        container = proxy_container(GATEWAY, self.image, [*scope, *self.more_flags], GATEWAY_PORT)
        return [
            component.manifest("v1", "Service", spec=service),
            component.proxy_deployment(container),
            component.disruption_budget(),
        ]
