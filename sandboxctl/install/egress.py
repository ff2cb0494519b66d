"""The egress gateway's objects."""

from dataclasses import dataclass

from api import Resource, SandboxPolicy, Secret, Service
from api.model import Json
from api.rbac import rbac_rules
from api.sandboxes.egress import GATEWAY, GATEWAY_PORT, SECRET_READER_ROLE
from controller import Permission
from controller.secretaccess.reconciler import RoleBinding
from dataplane.egress import keyring
from dataplane.egress.credentials import GUARD_KINDS
from dataplane.egress.main import Gateway
from dataplane.egress.secrets import SECRET_PERMISSION
from dataplane.egress.settings import read_settings
from sandboxctl.install.components import RBAC, Component, proxy_container
from sandboxctl.install.credential_guard import DELEGATE_RULE

_OWNING_POLICIES = Permission(SandboxPolicy, "update", subresource="finalizers")


class _ClusterRole(Resource, kind="ClusterRole", group=RBAC, version="v1", namespaced=False):
    pass


def egress_rules() -> dict[str, list[Json]]:
    """The gateway's, but for the last two, which are the controller's."""
    rules = rbac_rules(Gateway(read_settings({})).permissions())  # never run
    guard = [rule for rule in rules if rule["apiGroups"] == [GUARD_KINDS[0].info.group]]
    watching = [rule for rule in rules if rule not in guard]
    return {
        "watching": watching,
        "secrets": rbac_rules([SECRET_PERMISSION]),
        "home": [
            *rbac_rules([Permission(Secret, "create"), Permission(Service, "get")]),
            _only(keyring.SECRET, Permission(Secret, "get", "patch")),
        ],
        "guard": guard,
        "delegate": [DELEGATE_RULE],
        "binding": [
            *rbac_rules([Permission(RoleBinding, "get", "create", "delete"), _OWNING_POLICIES]),
            _only(SECRET_READER_ROLE, Permission(_ClusterRole, "bind")),
        ],
    }


def _only(name: str, permission: Permission) -> Json:
    [rule] = rbac_rules([permission])
    return {**rule, "resourceNames": [name]}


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
        if self.namespaced:
            wide, delegated = "Role", rules["delegate"]
            secrets = component.role("Role", "-secrets", rules["secrets"])
        else:
            wide, delegated = "ClusterRole", rules["delegate"] + rules["binding"]
            secrets = [component.manifest(f"{RBAC}/v1", wide, "-secrets", rules=rules["secrets"])]
        return [
            component.manifest("v1", "ServiceAccount"),
            *component.role(wide, "", rules["watching"]),
            *secrets,
            *component.role("Role", "-home", rules["home"]),
            *component.role("ClusterRole", f"-guard-{component.namespace}", rules["guard"]),
            *self.controller.role(wide, "-credentials", delegated),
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
