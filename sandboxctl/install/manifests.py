"""The one source of the install. `sandboxctl manifests`, kustomize and Helm all come from it."""

from dataclasses import dataclass, replace
from itertools import chain

from api import Lease, crd_for
from api.model import Json
from api.rbac import rbac_rules
from api.sandboxes import ALL_KINDS
from api.sandboxes.egress import GATEWAY
from api.sandboxes.images import CONTROL_IMAGE, RUNTIME_IMAGE
from api.sandboxes.policy import SANDBOX_DNS
from controller import Manager, Permission, Settings, add_sandbox_controllers
from controller.cluster_ranges import RANGE_SOURCES
from controller.enforcement.monitor import MONITOR_PERMISSIONS
from controller.operator.component import restricted_namespace
from controller.shortform.namespaces import PULL_SECRET_PERMISSION
from controller.snapshot.csi import CSI_PERMISSIONS
from dataplane.router.settings import DEFAULT_AUTHZ_MODE
from sandboxctl.install.api import (
    api_flags,
    api_program,
    audit_flags,
    audit_rbac,
    http_route,
    ingress,
)
from sandboxctl.install.components import PART_OF, Component, Program
from sandboxctl.install.credential_guard import credential_guard
from sandboxctl.install.proxies import ROUTER, dns_program, gateway_program, router_program
from sandboxctl.install.snapshot_guard import snapshot_guard
from sandboxctl.install.user_roles import user_roles

NAME = "agent-sandbox-controller"
NAMESPACE = "agent-sandbox-system"
IMAGE = CONTROL_IMAGE
CONFIG_MAP = "agent-sandbox-config"
NAMESPACES_ROLE = "-namespaces"
SNAPSHOTS_ROLE = "-snapshots"
CSI_ROLE = "-csi-snapshots"
RANGES_ROLE = "-cluster-ranges"
LEASES_ROLE = "-namespaced-controllers"
NETWORK_CHECK_ROLE = "-network-check"
PULL_SECRETS_ROLE = "-pull-secrets"


def crds() -> list[Json]:
    return [crd_for(kind) for kind in ALL_KINDS]


def role_rules() -> dict[str, list[Json]]:
    """By role name suffix, from what the reconcilers declare."""
    core, policies = _rules(Settings(extensions=False)), Settings(extensions=False, policies=True)
    dedicated = replace(policies, dedicated_namespaces=True, image_pull_secrets=("any",))
    hibernating = Settings(policies=True, hibernation=True)
    return {
        "": core,
        "-extensions": _beyond(core, Settings()),
        "-policies": _beyond(core, replace(policies, hibernation=True, resize=True)),
        SNAPSHOTS_ROLE: _beyond(_rules(hibernating), replace(hibernating, snapshots=True)),
        CSI_ROLE: rbac_rules(CSI_PERMISSIONS),
        NAMESPACES_ROLE: _beyond(_rules(policies), dedicated),
        PULL_SECRETS_ROLE: rbac_rules([PULL_SECRET_PERMISSION]),
        RANGES_ROLE: _beyond(_rules(Settings()), Settings(range_sources=RANGE_SOURCES)),
        LEASES_ROLE: rbac_rules([Permission(Lease, "get", "list", "watch")]),
        NETWORK_CHECK_ROLE: rbac_rules(MONITOR_PERMISSIONS),
        "-leader-election": rbac_rules([Permission(Lease, "get", "create", "patch")]),
    }


def _beyond(granted: list[Json], settings: Settings) -> list[Json]:
    return [rule for rule in _rules(settings) if rule not in granted]


def _rules(settings: Settings) -> list[Json]:
    manager = Manager()  # never run, so it reads no kubeconfig
    add_sandbox_controllers(manager, settings)
    return rbac_rules(manager.permissions())


@dataclass(frozen=True)
class Install:
    """The choices of one install, and the Kubernetes objects that follow from them.

    It needs no cluster. After a change here, `make generate` brings config/ and the chart in line.
    """

    namespace: str = NAMESPACE
    image: str = IMAGE
    namespaced: bool = False
    """Serve only `namespace`, with Roles alone. The namespace and the CRDs must exist."""
    router_auth: str | None = DEFAULT_AUTHZ_MODE
    """None leaves the router out."""
    router_flags: tuple[str, ...] = ()
    runtime_image: str = RUNTIME_IMAGE
    dedicated_namespaces: bool = False
    egress_flags: tuple[str, ...] | None = None
    """None leaves the egress gateway out."""
    extensions: bool = True
    """Also control claims, pools and templates."""
    flags: tuple[str, ...] = ()
    """More flags for the controller."""
    pull_secrets: tuple[str, ...] = ()
    """For both images, by name in each namespace that runs one."""
    audit: bool = False
    api: bool = False
    """Have the router serve the E2B API. That implies `audit`."""
    api_domain: str = ""
    api_ingress_class: str = ""
    api_gateway: tuple[str, str] | None = None
    """The namespace and the name of a Gateway."""

    def everything(self) -> list[Json]:
        return [*([] if self.namespaced else crds()), *self.without_crds()]

    def without_crds(self) -> list[Json]:
        shared = [] if self.namespaced else [self.own_namespace(), *snapshot_guard(), *user_roles()]
        # sandbox-dns first: a pod that starts before it has an address never resolves its peers.
        controller = self.rbac() + self.workload()
        return [*shared, *self.dns(), *controller, *self.router(), *self.egress()]

    def own_namespace(self) -> Json:
        return restricted_namespace(self.namespace)

    def rbac(self) -> list[Json]:
        objects = [self._component.manifest("v1", "ServiceAccount")]
        needed = {
            "-extensions": self.extensions,
            NAMESPACES_ROLE: self.dedicated_namespaces,
            PULL_SECRETS_ROLE: self.dedicated_namespaces,
            CSI_ROLE: not self.namespaced,
            RANGES_ROLE: not self.namespaced,
            LEASES_ROLE: not self.namespaced,
        }
        for suffix, rules in role_rules().items():
            if not needed.get(suffix, True):
                continue
            at_home = suffix in ("-leader-election", NETWORK_CHECK_ROLE, PULL_SECRETS_ROLE)
            kind = "Role" if at_home else self._component.role_kind
            objects += self._component.role(kind, suffix, rules)
        return objects

    def workload(self) -> list[Json]:
        config = {"name": "config", "configMap": {"name": CONFIG_MAP, "optional": True}}
        service = {
            "selector": self._component.selector,
            "ports": [{"name": "metrics", "port": 8080, "targetPort": "metrics"}],
        }
        return [
            self._component.deployment(self._container(), config),
            self._component.manifest("v1", "Service", spec=service),
            self._component.disruption_budget(),
        ]

    def router(self) -> list[Json]:
        return [*chain(*self.router_program(self.router_auth))] if self.router_auth else []

    def dns(self) -> list[Json]:
        return [*chain(*self.dns_program())]

    def egress(self) -> list[Json]:
        if self.egress_flags is None:
            return []
        return [*credential_guard(), *chain(*self.gateway_program())]

    def router_program(self, auth: str) -> Program:
        router, audits = self._router, self.audit or self.api
        flags = [
            *(audit_flags(router) if audits else ()),
            *(api_flags(self.api_domain) if self.api else ()),
        ]
        rbac, workload = router_program(router, auth, [*flags, *self.router_flags])
        api = api_program(router) if self.api else Program([], [])
        rbac += [*(audit_rbac(router) if audits else ()), *api.rbac]
        return Program(rbac, [*workload, *api.workload, *self.api_routes()])

    def api_routes(self) -> list[Json]:
        routes = []
        if self.api_ingress_class:
            routes.append(ingress(self._router, self.api_domain, self.api_ingress_class))
        if self.api_gateway:
            routes.append(http_route(self._router, self.api_domain, *self.api_gateway))
        return routes

    @property
    def _router(self) -> Component:
        # The original's router has the same names. The label tells an uninstall which is ours.
        return replace(self._component, name=ROUTER, more_labels=PART_OF)

    def dns_program(self) -> Program:
        return dns_program(replace(self._component, name=SANDBOX_DNS))

    def gateway_program(self) -> Program:
        gateway = replace(self._component, name=GATEWAY)
        return gateway_program(gateway, self._component, self.egress_flags or ())

    @property
    def _component(self) -> Component:
        return Component(
            NAME, self.namespace, self.image, self.namespaced, pull_secrets=self.pull_secrets
        )

    def _container(self) -> Json:
        flags = ["--leader-elect=true"]
        if self.extensions:
            flags.append("--extensions")
        flags += self._component.scope_flags
        if (self.router_auth or self.egress_flags is not None) and self.namespace != NAMESPACE:
            flags.append(f"--router-namespace={self.namespace}")
        if self.runtime_image != RUNTIME_IMAGE:
            flags.append(f"--runtime-image={self.runtime_image}")
        if self.image != IMAGE:
            flags.append(f"--archiver-image={self.image}")
        if self.dedicated_namespaces:
            flags.append("--dedicated-namespaces")
        if self.pull_secrets:
            flags.append(f"--image-pull-secrets={','.join(self.pull_secrets)}")
        return {
            "image": self.image,
            "args": [*flags, *self.flags],
            "ports": [
                {"name": "metrics", "containerPort": 8080},
                {"name": "healthz", "containerPort": 8081},
            ],
            # No CPU limit: a throttled leader serves claims late, and may lose its Lease.
            "resources": {
                "requests": {"cpu": "100m", "memory": "256Mi"},
                "limits": {"memory": "1Gi"},
            },
            "volumeMounts": [
                {"name": "config", "mountPath": "/etc/sandbox-config", "readOnly": True}
            ],
        }
