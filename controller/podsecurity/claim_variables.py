"""Where sandboxd enforces rules, a claim's variables go only to its commands. No I/O.

A variable such as LD_PRELOAD would run code in sandboxd before it has confined itself. So the pod
gets each under a prefix that means nothing to any program, and sandboxd takes that off again.
"""

from collections.abc import Mapping

import msgspec

from api import Sandbox, SandboxPolicySpec
from api.model import Json
from api.sandboxes.names import OUR_GROUP
from controller.podsecurity.egress_proxy import OWN_VARIABLES
from controller.podsecurity.hardening import start_with_sandboxd
from controller.podsecurity.supervision import relies_on_sandboxd

# On a Sandbox, as JSON: the names that its claim set in the first container, each with the
# template's entry that it replaced, or null. Its policy may gain filesystem rules at any time.
CLAIM_VARIABLES = f"{OUR_GROUP}/claim-variables"

_PREFIX = "SANDBOXD_COMMAND_ENV_"


def annotation_for(replaced: Mapping[str, Json | None]) -> dict[str, str]:
    return {CLAIM_VARIABLES: msgspec.json.encode(replaced).decode()} if replaced else {}


def keep_from_sandboxd(spec: Json, sandbox: Sandbox, policy: SandboxPolicySpec) -> None:
    """Changes `spec` in place. Call it before `harden`."""
    text = sandbox.annotations.get(CLAIM_VARIABLES)
    if not (relies_on_sandboxd(policy) and text and spec.get("containers")):
        return
    container = spec["containers"][0]
    entries = container.get("env") or []
    try:
        replaced = msgspec.json.decode(text, type=dict[str, Json | None])
    except (msgspec.DecodeError, RecursionError):  # any of them may be the claim's
        replaced = dict.fromkeys(entry["name"] for entry in entries)
    gateways = _set_for_gateway(policy)
    templates = (replaced.get(entry["name"], entry) for entry in entries)
    claims = (entry for entry in entries if entry["name"] in replaced.keys() - gateways)
    container["env"] = [
        *filter(None, templates),
        *({**entry, "name": _PREFIX + entry["name"]} for entry in claims),
    ]
    # By a flag, so that an image which would drop the variables fails instead.
    start_with_sandboxd(container, f"--command-env-prefix={_PREFIX}")


def _set_for_gateway(policy: SandboxPolicySpec) -> set[str]:
    """These win over a claim's, as they do without filesystem rules."""
    if policy.egress is None:
        return set()
    return {*OWN_VARIABLES, *(each.variable for each in policy.egress.credentials)}
