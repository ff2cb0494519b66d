"""A token for callers that reach the router over the network, as an agent in the cluster does."""

from api import Client
from api.client.apply import apply
from controller.operator.component import RBAC, manifest


async def account_token(
    client: Client, namespace: str, name: str, role: str | None = "agent-sandbox-edit"
) -> str:
    """Of a ServiceAccount that has the ClusterRole `role` in its own namespace."""
    metadata = {"name": name}
    await apply(client, manifest("v1", "ServiceAccount", metadata), namespace)
    if role:
        given, to = {"kind": "ClusterRole", "name": role}, {"kind": "ServiceAccount", "name": name}
        binding = manifest(f"{RBAC}/v1", "RoleBinding", metadata, roleRef=given, subjects=[to])
        await apply(client, binding, namespace)
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
    issued = await client.request("POST", path, {"spec": {"expirationSeconds": 24 * 3600}})
    return str(issued["status"]["token"])
