"""What a policy asks of sandboxd's supervisor, which sees each program and connection. No I/O."""

import functools

import msgspec

from api import SandboxPolicySpec
from api.model import to_json
from api.sandboxes.detection import Detection
from api.supervision import Rule, Supervision


@functools.lru_cache(maxsize=256)
def _supervision(identify: bool, detection: Detection | None, resolve: bool) -> str:
    rules = msgspec.convert(
        [to_json(r) for r in detection.rules] if detection else [], tuple[Rule, ...]
    )
    return msgspec.json.encode(
        Supervision(identify, detection is not None, rules, resolve)
    ).decode()


def relies_on_sandboxd(policy: SandboxPolicySpec) -> bool:
    """Whether sandboxd enforces some of it, so that no code may get into sandboxd."""
    return bool(policy.filesystem or supervision_of(policy))


def supervision_of(policy: SandboxPolicySpec) -> str:
    """As JSON. Empty if it asks for none, and then nothing is supervised."""
    identify = policy.egress is not None and any(rule.programs for rule in policy.egress.rules)
    if not identify and policy.detection is None:
        return ""
    return _supervision(identify, policy.detection, policy.may_use_dns)
