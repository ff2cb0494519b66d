"""What controllers may do. The start-up check and the shipped RBAC both come from here."""

from collections.abc import Iterable
from typing import NamedTuple

from api.model import Json
from api.resource import Resource


class Access(NamedTuple):
    group: str
    plural: str
    subresource: str
    verb: str
    namespaced: bool

    @property
    def resource(self) -> str:
        return f"{self.plural}/{self.subresource}" if self.subresource else self.plural


class Permission:
    """The right to use some verbs on a kind: `Permission(Pod, "get", "delete")`."""

    def __init__(self, kind: type[Resource], *verbs: str, subresource: str = "") -> None:
        info = kind.info
        self.accesses = [
            Access(info.group, info.plural, subresource, verb, info.namespaced) for verb in verbs
        ]


def accesses(permissions: Iterable[Permission]) -> list[Access]:
    return sorted({access for permission in permissions for access in permission.accesses})


def rbac_rules(permissions: Iterable[Permission], namespaced: bool | None = None) -> list[Json]:
    """The `rules` of a role that grants exactly these permissions, or those of one scope."""
    verbs: dict[tuple[str, str], list[str]] = {}
    for access in accesses(permissions):
        if namespaced in (None, access.namespaced):
            verbs.setdefault((access.group, access.resource), []).append(access.verb)
    return [
        {"apiGroups": [group], "resources": [resource], "verbs": granted}
        for (group, resource), granted in verbs.items()
    ]


def only_for(name: str, permission: Permission) -> Json:
    [rule] = rbac_rules([permission])
    return {**rule, "resourceNames": [name]}
