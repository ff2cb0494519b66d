"""Check that the router turns a stranger away."""

from collections.abc import AsyncIterator

from api import ApiError, Client, Key, Service, Unauthorized
from dataplane import ports
from dataplane.router.settings import DEFAULT_AUTHZ_MODE
from sandboxctl.doctor.finding import Finding
from sandboxctl.doctor.installation import Deployment
from sandboxctl.install.router import ROUTER, SERVICE

CHECK = "Router's access"

_OPEN = "any pod can run code in every claimed sandbox"
_NO_SUCH_SANDBOX = {"X-Sandbox-ID": "sandboxctl-doctor", "X-Sandbox-Namespace": "kube-public"}


async def check_router_access(client: Client, namespace: str) -> AsyncIterator[Finding]:
    """By calling its Service: an older image or a mesh's sidecar opens it whatever its flags."""
    if (deployment := await client.find(Deployment, Key(namespace, ROUTER))) is None:
        return
    flags = deployment.flags
    mode = flags.get("authz-mode", DEFAULT_AUTHZ_MODE)
    if flags.get("mtls-mode") == "required":
        yield Finding(CHECK, "ok", "it admits only clients with a certificate")
    elif mode == "allow-all":
        remedy = "Apply `sandboxctl manifests` without --router-auth=allow-all."
        yield Finding(CHECK, "failed", f"its mode is allow-all: {_OPEN}", remedy)
    else:
        service = await client.get(Service, Key(namespace, SERVICE))
        yield await _call(client, service, "https" if "tls-cert-file" in flags else "http")


async def _call(client: Client, service: Service, scheme: str) -> Finding:
    """The API server's proxy drops our own credentials on the way."""
    target = f"{scheme}:{service.name}:{ports.ROUTER}"
    path = f"/api/v1/namespaces/{service.namespace}/services/{target}/proxy/"
    try:
        await client.request("GET", path, headers=_NO_SUCH_SANDBOX)
    except Unauthorized:
        return Finding(CHECK, "ok", "its Service refuses a call with no token")
    except ApiError as error:
        if error.code != 404:  # which only a caller that it has admitted is told
            raise
    remedy = "Run this release's image, with no service mesh's sidecar in its pods."
    return Finding(CHECK, "failed", f"its Service admits a call with no token: {_OPEN}", remedy)
