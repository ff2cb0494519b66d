"""What changed from v1alpha1 to v1beta1. Objects are edited in place, so comments stay."""

from collections.abc import MutableMapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from ruamel.yaml.comments import CommentedMap

from api import Sandbox, SandboxClaim, SandboxClaimSpec, SandboxTemplate, SandboxWarmPool
from api.model import Json
from api.sandboxes import KINDS, names

Node: TypeAlias = Any  # a mapping that remembers its comments and positions

_OLD_KINDS = {(f"{kind.info.group}/v1alpha1", kind.info.kind): kind for kind in KINDS}
_CLAIM_FIELDS = {"sandboxTemplateRef", "warmpool", *SandboxClaimSpec.__struct_encode_fields__}
_VOLUME_POLICY = "api.agents.x-k8s.io/v1beta1-volume-claim-templates-policy"


class Fault(Exception):
    """What is wrong, and the line of its document (from 0) that it is on."""

    def __init__(self, node: Node, key: str | None, cause: str) -> None:
        super().__init__(cause)
        places: Any = getattr(node, "lc", None)
        known = places and key in (places.data or {})
        self.line: int = places.key(key)[0] if known else getattr(places, "line", 0) or 0


def is_old(obj: Node) -> bool:
    return isinstance(obj, MutableMapping) and _type_of(obj) in _OLD_KINDS


def unshare(obj: Node) -> None:
    """Give it its own copy of what it shares by anchor or `<<`, before any object is changed."""
    for path in (["spec"], ["status"], ["metadata"], ["metadata", "annotations"]):
        parent = obj.get(path[0]) if len(path) > 1 else obj
        node = parent.get(path[-1]) if isinstance(parent, MutableMapping) else None
        if isinstance(node, CommentedMap) and (node.merge or node.yaml_anchor()):
            parent[path[-1]] = own = CommentedMap(node.items())
            own.lc.line, own.lc.data = node.lc.line, node.lc.data


def require_known(obj: Node) -> None:
    version, kind = _type_of(obj)
    if version in {old for old, _ in _OLD_KINDS} and (version, kind) not in _OLD_KINDS:
        raise Fault(obj, "apiVersion", f"{version} has no kind {kind}")


@dataclass
class Converter:
    """Show it every object first, so that a claim can find a pool that comes later."""

    notes: list[str] = field(default_factory=list)
    _pools: dict[tuple[str, str], list[str]] = field(default_factory=dict)
    _pool_names: set[tuple[str, str]] = field(default_factory=set)

    def learn(self, obj: Node) -> None:
        version, kind = _type_of(obj)
        if kind == "SandboxWarmPool" and version.startswith(f"{names.EXTENSIONS_GROUP}/"):
            namespace, name = _identity(obj)
            template = _template_name(_mapping(obj, "spec"))
            self._pools.setdefault((namespace, template), []).append(name)
            self._pool_names.add((namespace, name))

    def convert(self, obj: Node) -> list[Json]:
        """Return any new objects that this one needs."""
        kind, spec = _OLD_KINDS[_type_of(obj)], _mapping(obj, "spec")
        obj["apiVersion"] = kind.info.api_version
        if kind is Sandbox:
            _convert_sandbox(obj, spec)
        elif kind is SandboxTemplate:
            _convert_template(obj, spec)
        elif kind is SandboxClaim and "warmPoolRef" not in spec:
            return self._convert_claim(obj, spec)
        return []

    def _convert_claim(self, claim: Node, spec: Node) -> list[Json]:
        (namespace, name), template = _identity(claim), _template_name(spec)
        for key in spec:
            if key not in _CLAIM_FIELDS:
                raise Fault(spec, key, f"a claim has no field spec.{key}")
        choice = spec.get("warmpool") or "default"
        if not isinstance(choice, str):
            raise Fault(spec, "warmpool", "spec.warmpool must be default, none or a pool's name")
        pool, real_pools = choice, self._pools.get((namespace, template), [])
        if choice == "default" and real_pools:
            pool = real_pools[0]
            if len(real_pools) > 1:
                self.notes.append(
                    f"claim {name} could use any of {', '.join(real_pools)}; chose {pool}"
                )
        elif choice in ("default", "none"):
            pool = f"shadow-pool-{template}"
            if choice == "default":
                self.notes.append(
                    f"claim {name} will start cold, as no pool for {template} is in the input"
                )
        _rename(
            spec, "sandboxTemplateRef", "warmPoolRef", _renamed(spec["sandboxTemplateRef"], pool)
        )
        spec.pop("warmpool", None)
        if (
            pool != f"shadow-pool-{template}"
            or pool == choice
            or (namespace, pool) in self._pool_names
        ):
            return []
        self._pool_names.add((namespace, pool))
        return [_shadow_pool(namespace, pool, template)]


def _convert_sandbox(sandbox: Node, spec: Node) -> None:
    if "replicas" in spec:
        replicas = spec["replicas"]
        if isinstance(replicas, bool) or replicas not in (0, 1, None):
            raise Fault(
                spec, "replicas", f"spec.replicas is {replicas!r}, but a Sandbox has 0 or 1"
            )
        mode = "Suspended" if replicas == 0 else "Running"
        if spec.get("operatingMode", mode) != mode:
            raise Fault(spec, "replicas", "spec.replicas and spec.operatingMode disagree")
        _rename(spec, "replicas", "operatingMode", mode)
    if isinstance(sandbox.get("status"), MutableMapping):
        sandbox["status"].pop("replicas", None)


def _convert_template(template: Node, spec: Node) -> None:
    metadata = _mapping(template, "metadata")
    annotations = metadata.get("annotations")
    if not isinstance(annotations, MutableMapping) or _VOLUME_POLICY not in annotations:
        return
    if (policy := annotations[_VOLUME_POLICY]) not in ("Allowed", "Overrides", "Disallowed"):
        raise Fault(
            annotations, _VOLUME_POLICY, f"{policy!r} is not Allowed, Overrides or Disallowed"
        )
    spec.insert(0, "volumeClaimTemplatesPolicy", str(policy))
    annotations.pop(_VOLUME_POLICY, None)
    if not annotations:
        metadata.pop("annotations", None)


def _shadow_pool(namespace: str, name: str, template: str) -> Json:
    annotations = {
        f"{names.GROUP}/migration-shadow": "true",
        f"{names.GROUP}/migration-source-template": template,
    }
    where = {"namespace": namespace} if namespace else {}
    return {
        "apiVersion": SandboxWarmPool.info.api_version,
        "kind": SandboxWarmPool.info.kind,
        "metadata": {"name": name, **where, "annotations": annotations},
        "spec": {"replicas": 0, "sandboxTemplateRef": {"name": template}},
    }


def _type_of(obj: Node) -> tuple[str, str]:
    return str(obj.get("apiVersion")), str(obj.get("kind"))


def _identity(obj: Node) -> tuple[str, str]:
    metadata = _mapping(obj, "metadata")
    name = metadata.get("name") or metadata.get("generateName")
    return str(metadata.get("namespace") or ""), str(name)


def _mapping(parent: Node, key: str) -> Node:
    if not isinstance(parent.get(key), MutableMapping):
        raise Fault(parent, key, f"{key} is missing, or is not a mapping")
    return parent[key]


def _template_name(spec: Node) -> str:
    reference = _mapping(spec, "sandboxTemplateRef")
    if not isinstance(reference.get("name"), str) or not reference["name"]:
        raise Fault(reference, "name", "sandboxTemplateRef needs a name")
    return str(reference["name"])


def _renamed(reference: Node, name: str) -> Node:
    """A copy, because a pool may share this mapping through an anchor."""
    copy = reference.copy()
    copy.yaml_set_anchor(None)
    copy["name"] = name
    return copy


def _rename(node: Node, old: str, new: str, value: object) -> None:
    position, comment = list(node).index(old), node.ca.items.get(old)
    node.pop(old, None)
    node.insert(min(position, len(node)), new, value)
    if comment:
        node.ca.items[new] = comment
