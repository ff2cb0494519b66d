"""Run a manager with only the permissions that it declares, as it will run once it is deployed."""

import json
import secrets
from pathlib import Path

from api import Client, SetupError
from api.client.apply import apply
from api.rbac import rbac_rules
from controller import Manager
from controller.operator.component import RBAC, manifest
from controller.process.preflight import check_permissions


class Account:
    """A user with no rights at first. `kubeconfig` acts as it, through an administrator's."""

    def __init__(self, administrator: Path) -> None:
        self._name = f"operator-{secrets.token_hex(4)}"
        config = json.loads(administrator.read_text())
        config["users"][0]["user"]["as"] = self._name
        self.kubeconfig = administrator.with_name(f"{self._name}.kubeconfig")
        self.kubeconfig.write_text(json.dumps(config))

    async def grant(self, manager: Manager, client: Client) -> None:
        metadata, rules = {"name": self._name}, rbac_rules(manager.permissions())
        role = {"apiGroup": RBAC, "kind": "ClusterRole", **metadata}
        user = {"apiGroup": RBAC, "kind": "User", **metadata}
        await apply(client, manifest(f"{RBAC}/v1", "ClusterRole", metadata, rules=rules))
        binding = manifest(f"{RBAC}/v1", "ClusterRoleBinding", metadata, roleRef=role)
        await apply(client, binding | {"subjects": [user]})

    async def is_granted(self, manager: Manager) -> bool:
        async with Client(self.kubeconfig) as client:
            try:
                await check_permissions(client, manager.permissions()[:1], None)
            except SetupError:
                return False
        return True
