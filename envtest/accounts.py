"""Run a manager with only the permissions that it declares, as it will run once it is deployed."""

import json
import secrets
from collections.abc import Sequence
from pathlib import Path

from api import Client, ConfigMap, Forbidden, ObjectMeta, OwnerReference, Resource, SetupError
from api.client.apply import apply
from api.rbac import rbac_rules
from controller import Permission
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

    async def grant(self, permissions: Sequence[Permission], client: Client) -> None:
        metadata, rules = {"name": self._name}, rbac_rules(permissions)
        role = {"apiGroup": RBAC, "kind": "ClusterRole", **metadata}
        user = {"apiGroup": RBAC, "kind": "User", **metadata}
        await apply(client, manifest(f"{RBAC}/v1", "ClusterRole", metadata, rules=rules))
        binding = manifest(f"{RBAC}/v1", "ClusterRoleBinding", metadata, roleRef=role)
        await apply(client, binding | {"subjects": [user]})

    async def is_granted(self, permissions: Sequence[Permission]) -> bool:
        async with Client(self.kubeconfig) as client:
            try:
                await check_permissions(client, permissions[:1], None)
            except SetupError:
                return False
        return True


class OwnerProbe:
    """Finds out whether admission accepts objects of some kinds as owners.

    For anyone but an administrator, it looks an owner's kind up in a list that the API server
    renews only every 30 s. Until then it refuses the children of a kind that is newer.
    """

    def __init__(self, administrator: Path, kinds: Sequence[type[Resource]]) -> None:
        self._account, self._kinds = Account(administrator), kinds

    async def grant(self, client: Client) -> None:
        owning = (Permission(kind, "update", subresource="finalizers") for kind in self._kinds)
        await self._account.grant([Permission(ConfigMap, "create"), *owning], client)

    async def succeeds(self) -> bool:
        async with Client(self._account.kubeconfig) as client:
            try:
                for kind in self._kinds:
                    await client.dry_run(_child_of_a(kind))
            except Forbidden:
                return False
        return True


def _child_of_a(kind: type[Resource]) -> ConfigMap:
    owner = OwnerReference(
        api_version=kind.info.api_version,
        kind=kind.info.kind,
        name="any",
        uid="any",
        block_owner_deletion=True,
    )
    metadata = ObjectMeta(generate_name="probe-", namespace="default", owner_references=(owner,))
    return ConfigMap(metadata=metadata)
