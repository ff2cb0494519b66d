"""The objects of the router, of the egress gateway, and of sandbox-dns, which resolves peers."""

from collections.abc import Sequence

from api import Resource, SandboxPolicy, Secret, Service
from api.model import Json
from api.rbac import rbac_rules
from api.sandboxes.egress import GATEWAY_AUTHORITY, GATEWAY_PORT, SECRET_READER_ROLE
from api.sandboxes.policy import SANDBOX_DNS_PORT
from controller import Permission
from controller.operator.component import RBAC
from controller.secretaccess.reconciler import RoleBinding
from dataplane import ports
from dataplane.activity import ACTIVITY_PERMISSIONS
from dataplane.dns.main import PERMISSIONS as DNS_PERMISSIONS
from dataplane.egress.cluster_addresses import RANGE_PERMISSIONS
from dataplane.egress.credentials import GUARD_KINDS, SECRET_PERMISSION
from dataplane.egress.main import Gateway
from dataplane.egress.settings import read_settings
from dataplane.router.copier import COPY_PERMISSIONS
from dataplane.router.detections import DETECTION_PERMISSIONS
from dataplane.router.resolver import PERMISSIONS
from dataplane.router.settings import DEFAULT_AUTHZ_MODE
from sandboxctl.install.components import Component, Program
from sandboxctl.install.credential_guard import DELEGATE_RULE

# The SDKs and the default NetworkPolicy look for these very names.
ROUTER = "sandbox-router"
SECRET_KEY = "key"  # in the Secret that is named like the router
SERVICE = f"{ROUTER}-svc"

ROUTER_RULES = rbac_rules(
    [*PERMISSIONS, *ACTIVITY_PERMISSIONS, *COPY_PERMISSIONS, *DETECTION_PERMISSIONS]
)
DNS_RULES = rbac_rules(DNS_PERMISSIONS)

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

_OWNING_POLICIES = Permission(SandboxPolicy, "update", subresource="finalizers")

_PROTOCOLS = {"dns": "UDP", "dns-tcp": "TCP"}


def router_program(router: Component, auth: str, more_flags: Sequence[str]) -> Program:
    rbac = router.account(ROUTER_RULES)
    # A namespace's administrator cannot bind this, and port-forwards work without it.
    if auth == "tokenreview" or (auth == DEFAULT_AUTHZ_MODE and not router.namespaced):
        suffix = f"-reviews-{router.namespace}"
        rbac.append(router.binding("ClusterRole", suffix, "system:auth-delegator"))
    flags = ["--proxy-timeout=1h", *router.scope_flags, *AUTH_FLAGS[auth], *more_flags]
    mount = {"name": "secret", "mountPath": _SECRET_FOLDER, "readOnly": True}
    container = router.proxy_container(flags, ports.ROUTER) | {"volumeMounts": [mount]}
    secret = {"name": "secret", "secret": {"secretName": ROUTER, "optional": True}}
    served = [{"name": "proxy", "port": ports.ROUTER, "targetPort": "proxy"}]
    return Program(rbac, router.proxy_workload(container, served, secret, suffix="-svc"))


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
            *rbac_rules([Permission(Secret, "get", "patch", names=[GATEWAY_AUTHORITY])]),
        ],
        "guard": guard,
        "ranges": rbac_rules(RANGE_PERMISSIONS),
        "delegate": [DELEGATE_RULE],
        "binding": [
            *rbac_rules([Permission(RoleBinding, "get", "create", "delete"), _OWNING_POLICIES]),
            *rbac_rules([Permission(_ClusterRole, "bind", names=[SECRET_READER_ROLE])]),
        ],
    }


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
        *([] if gateway.namespaced else gateway.role(kind, "-cluster-ranges", rules["ranges"])),
        *controller.role(kind, "-credentials", delegated),
    ]
    container = gateway.proxy_container([*gateway.scope_flags, *flags], GATEWAY_PORT)
    served = [{"name": "proxy", "port": GATEWAY_PORT, "targetPort": "proxy"}]
    return Program(rbac, gateway.proxy_workload(container, served))


def dns_program(dns: Component) -> Program:
    named = [{"name": name, "protocol": protocol} for name, protocol in _PROTOCOLS.items()]
    container = dns.proxy_container(dns.scope_flags, SANDBOX_DNS_PORT)
    container["ports"][:1] = [{**port, "containerPort": SANDBOX_DNS_PORT} for port in named]
    served = [{**port, "port": 53, "targetPort": port["name"]} for port in named]
    return Program(dns.account(DNS_RULES), dns.proxy_workload(container, served))
