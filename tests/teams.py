"""People and agents who have rights in one namespace alone."""

from api.client.apply import apply


async def account_token(env, name, role=None):
    """Of a new ServiceAccount, which has the ClusterRole `role` in the test's namespace."""
    return await token_of(env.client, env.namespace, name, role)


async def token_of(client, namespace, name, role=None):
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
    return (await client.request("POST", path, {"spec": {}}))["status"]["token"]
