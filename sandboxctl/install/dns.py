"""The objects of sandbox-dns, which resolves the names of peers."""

from api.model import Json
from api.rbac import rbac_rules
from api.sandboxes.policy import SANDBOX_DNS_PORT
from dataplane.dns.main import PERMISSIONS
from sandboxctl.install.components import Component, Program

_PROTOCOLS = {"dns": "UDP", "dns-tcp": "TCP"}


def dns_rules() -> list[Json]:
    return rbac_rules(PERMISSIONS)


def dns_program(dns: Component) -> Program:
    ports = [{"name": name, "protocol": protocol} for name, protocol in _PROTOCOLS.items()]
    container = dns.proxy_container(dns.scope_flags, SANDBOX_DNS_PORT)
    container["ports"][:1] = [{**port, "containerPort": SANDBOX_DNS_PORT} for port in ports]
    served = [{**port, "port": 53, "targetPort": port["name"]} for port in ports]
    return Program(dns.account(dns_rules()), dns.proxy_workload(container, served))
