"""The egress gateway's objects."""

from collections.abc import Sequence

from api import Resource, SandboxPolicy, Secret, Service
from api.model import Json
from api.rbac import rbac_rules
from api.sandboxes.egress import GATEWAY_PORT, SECRET_READER_ROLE
from controller import Permission
from controller.secretaccess.reconciler import RoleBinding
from dataplane.egress import keyring
from dataplane.egress.credentials import GUARD_KINDS
from dataplane.egress.main import Gateway
from dataplane.egress.secrets import SECRET_PERMISSION
from dataplane.egress.settings import read_settings
from sandboxctl.install.components import RBAC, Component, Program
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


def gateway_program(gateway: Component, controller: Component, flags: Sequence[str]) -> Program:
    rules, kind = egress_rules(), gateway.role_kind
    if gateway.namespaced:
        delegated = rules["delegate"]
        secrets = gateway.role(kind, "-secrets", rules["secrets"])
    else:  # the controller binds the Secrets' role in each namespace that needs it
        delegated = rules["delegate"] + rules["binding"]
        secrets = [gateway.manifest(f"{RBAC}/v1", kind, "-secrets", rules=rules["secrets"])]
    rbac = [
        *gateway.account(rules["watching"]),
        *secrets,
        *gateway.role("Role", "-home", rules["home"]),
        *gateway.role("ClusterRole", f"-guard-{gateway.namespace}", rules["guard"]),
        *controller.role(kind, "-credentials", delegated),
    ]
    container = gateway.proxy_container([*gateway.scope_flags, *flags], GATEWAY_PORT)
    served = [{"name": "proxy", "port": GATEWAY_PORT, "targetPort": "proxy"}]
    return Program(rbac, gateway.proxy_workload(container, served))
