"""A token for callers that reach the router over the network, as an agent in the cluster does."""

from api import Client
from api.client.apply import apply


async def account_token(
    client: Client, namespace: str, name: str, role: str | None = "agent-sandbox-edit"
) -> str:
    """Of a ServiceAccount that has the ClusterRole `role` in its own namespace."""
    account = {"apiVersion": "v1", "kind": "ServiceAccount", "metadata": {"name": name}}
    await apply(client, account, namespace)
    if role:
        binding = {
            "apiVersion": "rbac.authorization.k8s.io/v1",
            "kind": "RoleBinding",
            "metadata": {"name": name},
            "roleRef": {"kind": "ClusterRole", "name": role},
            "subjects": [{"kind": "ServiceAccount", "name": name}],
        }
        await apply(client, binding, namespace)
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{name}/token"
    issued = await client.request("POST", path, {"spec": {"expirationSeconds": 24 * 3600}})
    return str(issued["status"]["token"])
