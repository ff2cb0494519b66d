"""The ClusterRoles for people and agents. Each also joins the built-in role of its last word.

None has pods/portforward: bound cluster-wide, that would reach the router, and so every sandbox.
"""

from api import (
    Sandbox,
    SandboxActivity,
    SandboxClaim,
    SandboxFork,
    SandboxKey,
    SandboxPolicy,
    SandboxRollback,
    SandboxSnapshot,
    SandboxTemplate,
    SandboxWarmPool,
    ShortSandbox,
)
from api.model import Json
from api.rbac import rbac_rules
from api.sandboxes import ALL_KINDS
from api.sandboxes.snapshot import USE_VERB
from controller import Permission
from controller.operator.component import RBAC, manifest
from dataplane.router.auth import ACCESS_SUBRESOURCE, ACCESS_VERB
from sandboxctl.install.components import PART_OF

_WRITE = ("create", "update", "patch", "delete", "deletecollection")

_VIEW = [Permission(kind, "get", "list", "watch") for kind in ALL_KINDS]
# Whoever may write the other kinds may, in effect, create any pod.
_EDIT = [
    *_VIEW,
    *(Permission(kind, *_WRITE) for kind in (SandboxClaim, ShortSandbox)),
    *(Permission(kind, *_WRITE) for kind in (SandboxSnapshot, SandboxFork, SandboxRollback)),
    Permission(SandboxSnapshot, USE_VERB),
    Permission(Sandbox, ACCESS_VERB, subresource=ACCESS_SUBRESOURCE),
    Permission(SandboxActivity, "patch"),
]
_ADMIN = [
    *_EDIT,
    *(
        Permission(kind, *_WRITE)
        for kind in (Sandbox, SandboxKey, SandboxPolicy, SandboxTemplate, SandboxWarmPool)
    ),
    Permission(SandboxWarmPool, "get", "update", "patch", subresource="scale"),
]


def user_roles() -> list[Json]:
    roles = []
    for level, permissions in (("view", _VIEW), ("edit", _EDIT), ("admin", _ADMIN)):
        labels = {**PART_OF, f"{RBAC}/aggregate-to-{level}": "true"}
        metadata = {"name": f"agent-sandbox-{level}", "labels": labels}
        roles.append(manifest(f"{RBAC}/v1", "ClusterRole", metadata, rules=rbac_rules(permissions)))
    return roles
