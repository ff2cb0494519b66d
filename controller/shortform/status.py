"""A short form's status. No I/O."""

import re
from datetime import datetime

import msgspec

from api import Condition, Sandbox, ShortSandbox
from api.sandboxes.short_form import ShortSandboxStatus

_NO_RUNTIME_CLASS = re.compile(r'RuntimeClass "(.+?)" not found')


def mirrored(
    short: ShortSandbox, sandbox: Sandbox | None, now: datetime, ready: Condition | None = None
) -> ShortSandboxStatus:
    theirs = sandbox.status.conditions if sandbox else ()
    conditions = [*(_explained(short, condition) for condition in theirs), *filter(None, [ready])]
    latest = {condition.type: condition for condition in conditions}
    kept = tuple(condition for condition in short.status.conditions if condition.type in latest)
    fields = msgspec.structs.asdict(sandbox.status) if sandbox else {}
    status = ShortSandboxStatus(**fields).replace(conditions=kept)
    return status.with_conditions(latest.values(), short.metadata.generation, now).replace(
        namespace=short.sandbox_key.namespace if sandbox else ""
    )


def _explained(short: ShortSandbox, condition: Condition) -> Condition:
    if condition.type == "Ready" and (missing := _NO_RUNTIME_CLASS.search(condition.message)):
        message = (
            f'runtime {short.spec.runtime} needs the RuntimeClass "{missing[1]}", which this'
            " cluster lacks; no pod starts without it"
        )
        return condition.replace(reason="RuntimeClassNotFound", message=message)
    return condition
