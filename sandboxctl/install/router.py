"""The router's objects. The SDKs and the default NetworkPolicy look for these very names."""

from collections.abc import Sequence

from api.model import Json
from api.rbac import rbac_rules
from dataplane import ports
from dataplane.activity import ACTIVITY_PERMISSIONS
from dataplane.router.resolver import PERMISSIONS
from dataplane.router.settings import DEFAULT_AUTHZ_MODE
from sandboxctl.install.components import Component, Program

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


def router_program(router: Component, auth: str, more_flags: Sequence[str]) -> Program:
    rbac = router.account(router_rules())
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
