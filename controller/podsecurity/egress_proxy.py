"""Point a pod's programs at the egress gateway. No I/O."""

from api import Egress
from api.model import Json
from api.sandboxd import LOCAL_NAME_SERVER, TRANSPARENT_PROXY_VARIABLE
from api.sandboxes.egress import ADDRESS_KEY, BUNDLE_KEY, GATEWAY, PLACEHOLDER_PREFIX

BUNDLE_FOLDER = f"/etc/{GATEWAY}"

# The gateway checks this against the API server, and against the address that it comes from.
_POD_FIELDS = {
    "EGRESS_NAMESPACE": "metadata.namespace",
    "EGRESS_POD": "metadata.name",
    "EGRESS_POD_UID": "metadata.uid",
    "EGRESS_POD_IP": "status.podIP",
}
_PROXY = "http://$(EGRESS_NAMESPACE).$(EGRESS_POD):$(EGRESS_POD_UID)@$(EGRESS_ADDRESS)"
_TRUST_VARIABLES = (
    *("SSL_CERT_FILE", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE", "GIT_SSL_CAINFO", "PIP_CERT"),
    *("NODE_EXTRA_CA_CERTS", "DENO_CERT", "AWS_CA_BUNDLE", "CARGO_HTTP_CAINFO"),
    *("GRPC_DEFAULT_SSL_ROOTS_FILE_PATH", "HTTPLIB2_CA_CERTS", "NIX_SSL_CERT_FILE"),
)
_VARIABLES = {
    **dict.fromkeys(("HTTPS_PROXY", "https_proxy", "HTTP_PROXY", "http_proxy"), _PROXY),
    **dict.fromkeys(
        ("NO_PROXY", "no_proxy"), "localhost,127.0.0.1,::1,0.0.0.0,::,$(EGRESS_POD_IP)"
    ),
    **dict.fromkeys(_TRUST_VARIABLES, f"{BUNDLE_FOLDER}/{BUNDLE_KEY}"),
    "NODE_USE_ENV_PROXY": "1",
    TRANSPARENT_PROXY_VARIABLE: "true",
    "GIT_HTTP_PROXY_AUTHMETHOD": "basic",  # or git would try without first
}
_LOW_PORTS = "net.ipv4.ip_unprivileged_port_start"  # one that the restricted level allows
OWN_VARIABLES = frozenset({*_POD_FIELDS, "EGRESS_ADDRESS", *_VARIABLES})


def use_gateway(spec: Json, containers: list[Json], egress: Egress) -> None:
    """Changes them in place."""
    volume = {"name": GATEWAY, "configMap": {"name": GATEWAY}}
    spec["volumes"] = [*(spec.get("volumes") or ()), volume]
    _use_transparent_proxy(spec)
    ours = _variables(egress)
    for container in containers:
        theirs = [each for each in container.get("env") or () if each["name"] not in ours]
        # First, so that the container's own can refer to them.
        container["env"] = [*({"name": name, **value} for name, value in ours.items()), *theirs]
        mount = {"name": GATEWAY, "mountPath": BUNDLE_FOLDER, "readOnly": True}
        container["volumeMounts"] = [*(container.get("volumeMounts") or ()), mount]


def _use_transparent_proxy(spec: Json) -> None:
    """sandboxd's, which serves names and port 443 on loopback. No other name server is in reach."""
    config = spec.get("dnsConfig") or {}
    spec["dnsPolicy"] = "None"
    spec["dnsConfig"] = config | {"nameservers": [LOCAL_NAME_SERVER]}
    context = spec.setdefault("securityContext", {})
    sysctls = context.get("sysctls") or []
    if all(each.get("name") != _LOW_PORTS for each in sysctls):
        context["sysctls"] = [*sysctls, {"name": _LOW_PORTS, "value": "0"}]


def is_for_gateway(variable: Json) -> bool:
    return variable.get("value") == _PROXY or variable.get("value", "").startswith(
        PLACEHOLDER_PREFIX
    )


def _variables(egress: Egress) -> dict[str, Json]:
    address = {"configMapKeyRef": {"name": GATEWAY, "key": ADDRESS_KEY}}
    ours: dict[str, Json] = {
        **{
            name: {"valueFrom": {"fieldRef": {"fieldPath": field}}}
            for name, field in _POD_FIELDS.items()
        },
        "EGRESS_ADDRESS": {"valueFrom": address},
        **{name: {"value": value} for name, value in _VARIABLES.items()},
    }
    for credential in egress.credentials:
        ours.setdefault(credential.variable, {"value": PLACEHOLDER_PREFIX + credential.variable})
    return ours
