"""Whether a pool member still matches its template. Specs are compared by meaning."""

import functools
from typing import Any

import msgspec

from api import Sandbox, SandboxSpec, SandboxTemplate
from api.model import to_json
from api.quantities import parse_quantity
from api.sandboxes import names
from api.sandboxes.policy import policy_named_by
from api.sandboxes.snapshot import snapshot_named_by
from controller import Cache, compat
from controller.podsecurity.runtime import injection_of
from controller.settings import Settings
from controller.templates.desired import sandbox_spec_of

# For these fields, and only these, Kubernetes treats the zero value as unset.
_PLAIN_ZEROS = frozenset(
    {"hostIPC", "hostNetwork", "hostPID", "readOnly", "stdin", "stdinOnce", "tty"}
    | {"divisor", "hostPort", "lun", "partition", "initialDelaySeconds", "periodSeconds"}
    | {"failureThreshold", "successThreshold", "timeoutSeconds", "annotations", "labels"}
    | {"limits", "matchLabels", "metadata", "nodeSelector", "options", "overhead", "requests"}
    | {"resources", "volumeAttributes"}
)
_MEANINGFUL_WHEN_EMPTY = frozenset({"storageClassName"})
_USER_KEYED = frozenset(
    {"annotations", "labels", "matchLabels", "nodeSelector", "options", "volumeAttributes"}
)
_QUANTITIES = frozenset({"divisor", "sizeLimit"})
_QUANTITY_MAPS = frozenset({"limits", "overhead", "requests"})


class Revision:
    """A template's current content, ready to be compared with many members."""

    def __init__(self, template: SandboxTemplate, settings: Settings) -> None:
        self.template = template
        self.spec = sandbox_spec_of(template, settings)
        self.content_hash = _content_hash(self.spec)
        self.pod_template_hash = _content_hash(template.spec.pod_template)
        self._name_hash = names.name_hash(template.name)
        self._injection = injection_of(template)
        self._snapshot = snapshot_named_by(template)
        self._meaning = _meaning_of(self.spec)

    def outdates(self, member: Sandbox) -> bool:
        if member.labels.get(names.TEMPLATE_HASH) != self._name_hash:
            return True
        if injection_of(member) != self._injection or snapshot_named_by(member) != self._snapshot:
            return True
        if member.labels.get(names.TEMPLATE_CONTENT_HASH) == self.content_hash:
            return False
        # A different hash proves nothing: metadata counts in it, and others compute it otherwise.
        if (meaning := _meaning_of(member.spec)) == self._meaning:
            return False
        inherited = compat.inherited_pod_specs(member, self.template)
        pods = (self.spec.pod_template.replace(spec=spec) for spec in inherited)
        return all(meaning != _meaning_of(self.spec.replace(pod_template=pod)) for pod in pods)


def revision_of(template: SandboxTemplate, cache: Cache, settings: Settings) -> Revision:
    """Worked out once for each edit."""
    known = cache.state.find(template, Revision)
    if known and known.template is not template and _content(known.template) != _content(template):
        cache.state.pop(template, Revision)
    return cache.state.of(template, Revision, template, settings)


def same_pod_spec(one: SandboxSpec, other: SandboxSpec) -> bool:
    first, second = (msgspec.json.encode(spec.pod_template.spec) for spec in (one, other))
    return _normal_form(first) == _normal_form(second)


def _content(template: SandboxTemplate) -> object:
    # Not its generation: after a restore of etcd, one can come a second time with other content.
    return (
        template.spec,
        policy_named_by(template),
        injection_of(template),
        snapshot_named_by(template),
    )


def _content_hash(content: object) -> str:
    return names.name_hash(msgspec.json.encode(to_json(content), order="sorted").decode())


def _meaning_of(spec: SandboxSpec) -> object:
    volumes = spec.volume_claim_templates
    return (
        _normal_form(msgspec.json.encode(spec.pod_template.spec)),
        [
            (volume.metadata.name, _normal_form(msgspec.json.encode(volume.spec)))
            for volume in volumes
        ],
        spec.service,
        spec.failed_pod_policy,
        spec.persistent_volume_claim_retention_policy,
    )


@functools.lru_cache(maxsize=256)
def _normal_form(encoded: bytes) -> object:
    return _normalise(msgspec.json.decode(encoded), "")


def _normalise(node: Any, key: str) -> object:
    if key in _QUANTITIES:
        return _quantity(node)
    if isinstance(node, list):
        return [_normalise(item, "") for item in node]
    if not isinstance(node, dict) or key in _USER_KEYED:
        return node
    if key in _QUANTITY_MAPS:
        return {resource: _quantity(amount) for resource, amount in node.items()}
    fields = {name: _normalise(value, name) for name, value in node.items()}
    return {name: value for name, value in fields.items() if not _is_unset(name, value)}


def _is_unset(name: str, value: object) -> bool:
    if value == "":
        return name not in _MEANINGFUL_WHEN_EMPTY
    return value is None or value == [] or (not value and name in _PLAIN_ZEROS)


def _quantity(amount: object) -> object:
    try:
        return parse_quantity(amount)
    except (ValueError, ArithmeticError):
        return amount
