"""What controllers may do. The start-up check and the shipped RBAC both come from here."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from api.model import Json
from api.resource import Resource


class Access(NamedTuple):
    group: str
    plural: str
    subresource: str
    verb: str
    namespaced: bool
    name: str = ""

    @property
    def resource(self) -> str:
        return f"{self.plural}/{self.subresource}" if self.subresource else self.plural


class Permission:
    """The right to use some verbs on a kind: `Permission(Pod, "get", "delete")`.

    With `names`, only on those objects. RBAC cannot narrow a create, a list or a watch so.
    """

    def __init__(
        self, kind: type[Resource], *verbs: str, subresource: str = "", names: Sequence[str] = ()
    ) -> None:
        info = kind.info
        self.accesses = [
            Access(info.group, info.plural, subresource, verb, info.namespaced, name)
            for verb in verbs
            for name in ([names] if isinstance(names, str) else names) or [""]
        ]


def accesses(permissions: Iterable[Permission]) -> list[Access]:
    return sorted({access for permission in permissions for access in permission.accesses})


def rbac_rules(permissions: Iterable[Permission], namespaced: bool | None = None) -> list[Json]:
    """The `rules` of a role that grants exactly these permissions, or those of one scope."""
    verbs: dict[tuple[str, str, str], list[str]] = {}
    for access in accesses(permissions):
        if namespaced in (None, access.namespaced):
            verbs.setdefault((access.group, access.resource, access.name), []).append(access.verb)
    return [
        {"apiGroups": [group], "resources": [resource], "verbs": granted}
        | ({"resourceNames": [name]} if name else {})
        for (group, resource, name), granted in verbs.items()
    ]
