"""An HTTPS origin inside the local cluster, which has no route to any other."""

import ipaddress
import secrets
from typing import NamedTuple

from api import Client, Key, Pod
from api.client.apply import apply
from controller.operator.component import manifest
from controller.podsecurity.hardening import literal
from envtest import PYTHON_IMAGE, Cluster
from envtest.pki import Authority
from sandboxctl.wait import wait_for

# Service addresses that Kubernetes hands out last. The local gateway may reach them.
ORIGIN_RANGE = "10.96.0.128/25"

_PORT = 8443
_TIMEOUT_SECONDS = 90
_SERVING = f"""
import os, ssl, http.server
with open("/tmp/tls.pem", "w") as file:
    file.write(os.environ["TLS_PEM"])
tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
tls.load_cert_chain("/tmp/tls.pem")
server = http.server.ThreadingHTTPServer(("", {_PORT}), Handler)
server.socket = tls.wrap_socket(server.socket, server_side=True, do_handshake_on_connect=False)
server.serve_forever()
"""


class LocalOrigin(NamedTuple):
    host: str
    address: str
    """Its pod's."""
    ca_bundle: str


async def start_origin(
    cluster: Cluster,
    key: Key,
    source: str,
    env: dict[str, str],
    number: int = 0,
    image: str = PYTHON_IMAGE,
) -> LocalOrigin:
    """`source` defines an http.server `Handler`. Each origin needs its own `number`."""
    host = f"{key.name}.{key.namespace}.svc.cluster.local"
    authority = Authority(cluster.scratch / f"origin-{secrets.token_hex(4)}")
    authority.issue("origin", key.name, hosts=[host])
    pem = authority.key("origin").read_text() + authority.certificate("origin").read_text()
    container = {
        "name": "origin",
        "image": image,
        "command": ["python", "-c", literal(source + _SERVING)],
        "env": [{"name": name, "value": value} for name, value in {**env, "TLS_PEM": pem}.items()],
        "startupProbe": {"tcpSocket": {"port": _PORT}, "periodSeconds": 1, "failureThreshold": 60},
    }
    labels = {"origin": key.name}
    metadata = {"name": key.name, "labels": labels}
    pod_spec = {"containers": [container], "terminationGracePeriodSeconds": 0}
    address = str(ipaddress.ip_network(ORIGIN_RANGE)[number + 1])
    service = {
        "clusterIP": address,
        "selector": labels,
        "ports": [{"port": 443, "targetPort": _PORT}],
    }
    async with Client(cluster.kubeconfig) as client:
        for kind, spec in (("Pod", pod_spec), ("Service", service)):
            await apply(client, manifest("v1", kind, metadata, spec=spec), key.namespace)
        pod = await client.get(Pod, key)
        pod = await wait_for(client, pod, lambda p: p.ready, _TIMEOUT_SECONDS, "ready")
    return LocalOrigin(host, pod.status.pod_ips[0].ip, authority.certificate("ca").read_text())
