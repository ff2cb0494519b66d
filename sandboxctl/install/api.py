"""What the router needs besides, to serve the E2B API and to keep an audit log."""

from dataclasses import replace

from api import Resource, Secret
from api.model import Json
from api.rbac import rbac_rules
from controller import Permission
from dataplane import ports
from dataplane.router.e2b.server import API_PERMISSIONS
from sandboxctl.install.components import Component, Program

API = "sandbox-api"  # its Service, its Ingress or HTTPRoute, and the Secret with its signing key
API_PORT = 80
TLS_SECRET = f"{API}-tls"
KUBELET_ACCOUNT = "sandbox-router-usage"


class _Node(Resource, kind="Node", group="", version="v1", namespaced=False):
    pass


class _ServiceAccount(Resource, kind="ServiceAccount", group="", version="v1"):
    pass


API_RULES = rbac_rules(API_PERMISSIONS)


def api_flags(domain: str) -> list[str]:
    served = [f"--api-bind-address=:{ports.API}", f"--api-secret={API}"]
    return [*served, f"--api-domain={domain}"] if domain else served


def api_program(router: Component) -> Program:
    own = replace(router, name=API)
    signing = rbac_rules([Permission(Secret, "get", "patch", names=[API])])
    rbac = [
        *router.role(router.role_kind, "-api", API_RULES),
        *router.role("Role", "-api-secret", signing),
        own.manifest("v1", "Secret"),  # empty, so that no manifest holds the key
    ]
    served = [{"name": "http", "port": API_PORT, "targetPort": ports.API}]
    spec = {"type": "ClusterIP", "selector": router.selector, "ports": served}
    return Program(rbac, [own.manifest("v1", "Service", spec=spec)])


def ingress(router: Component, domain: str, ingress_class: str) -> Json:
    backend = {"service": {"name": API, "port": {"number": API_PORT}}}
    paths = [{"path": "/", "pathType": "Prefix", "backend": backend}]
    spec = {
        "ingressClassName": ingress_class,
        "tls": [{"hosts": [f"*.{domain}"], "secretName": TLS_SECRET}],
        "rules": [{"host": f"*.{domain}", "http": {"paths": paths}}],
    }
    return replace(router, name=API).manifest("networking.k8s.io/v1", "Ingress", spec=spec)


def http_route(router: Component, domain: str, gateway_namespace: str, gateway: str) -> Json:
    # With no timeout, since a command's response lasts as long as the command.
    rule = {"backendRefs": [{"name": API, "port": API_PORT}], "timeouts": {"request": "0s"}}
    spec = {
        "parentRefs": [{"namespace": gateway_namespace, "name": gateway}],
        "hostnames": [f"*.{domain}"],
        "rules": [rule],
    }
    return replace(router, name=API).manifest(
        "gateway.networking.k8s.io/v1", "HTTPRoute", spec=spec
    )


def audit_flags(router: Component) -> list[str]:
    return ["--audit"] if router.namespaced else ["--audit", f"--kubelet-account={KUBELET_ACCOUNT}"]


def audit_rbac(router: Component) -> list[Json]:
    """A namespace's administrator cannot grant these, and so gets no CPU or memory."""
    if router.namespaced:
        return []
    as_it = Permission(_ServiceAccount, "create", subresource="token", names=[KUBELET_ACCOUNT])
    reading = rbac_rules([Permission(_Node, "get", subresource="metrics")])
    return [
        *replace(router, name=KUBELET_ACCOUNT).account(reading),
        *router.role("ClusterRole", "-nodes", rbac_rules([Permission(_Node, "get")])),
        *router.role("Role", "-usage-token", rbac_rules([as_it])),
    ]
