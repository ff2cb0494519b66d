"""Wait for an object by watching it, so that a warm claim's time is not rounded up to a poll."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import TypeVar

from api import (
    Client,
    Expired,
    Resource,
    Sandbox,
    SandboxClaim,
    SetupError,
    ShortSandbox,
    TooManyRequests,
    Unavailable,
)
from api.resource import R
from api.sandboxes.claim import FATAL_REASONS, is_bad_image
from api.sandboxes.hibernation import ARCHIVED, IDLE, LASTING_FAILURES, RESTORING
from api.sandboxes.policy import POLICY_FAULTS
from api.selectors import EVERYTHING
from sandboxctl.output import printable

Served = TypeVar("Served", bound=Sandbox | ShortSandbox | SandboxClaim)

TERMINAL_REASONS = FATAL_REASONS | {*POLICY_FAULTS, "RuntimeClassNotFound"}

_LASTING = [f"({reason})" for reason in LASTING_FAILURES]
_RECONNECT_SECONDS = 0.5


async def wait_for(
    client: Client, obj: R, holds: Callable[[R], object], seconds: float, what: str
) -> R:
    """`what` completes "was not ...", for the error."""
    described = f"{obj.info.kind} {obj.name}"
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            latest: R | None = obj
            while latest and latest.uid == obj.uid and not holds(latest):
                latest = await _next_version(client, latest)
            if latest is None or latest.uid != obj.uid:
                raise SetupError(
                    f"{described} was deleted before it was {what}", "Create it again."
                )
            return latest
    raise SetupError(f"{described} was not {what} after {seconds:g} s", explain_hint(obj))


async def wait_until_ready(client: Client, obj: Served, seconds: float) -> Served:
    """Gives up at once if it never will be."""
    generation = obj.metadata.generation
    latest = await wait_for(client, obj, lambda o: is_decided(o, generation), seconds, "ready")
    if not latest.ready:
        raise SetupError(failure_of(latest), explain_hint(obj))
    return latest


def is_decided(obj: Served, generation: int) -> bool:
    """Whether, as of that generation, it is Ready or never will be."""
    ready = obj.status.condition("Ready")
    if ready is None or ready.observed_generation < generation:
        return False
    if ready.reason in (IDLE, ARCHIVED):  # such a claim is Ready, but has no pod yet
        return False
    unrestorable = ready.reason == RESTORING and any(f in ready.message for f in _LASTING)
    fails = ready.reason in TERMINAL_REASONS or unrestorable or is_bad_image(ready.message)
    return obj.ready or fails


def failure_of(obj: Served) -> str:
    ready = obj.status.condition("Ready")
    assert ready is not None
    return f"{obj.info.kind} {obj.name} failed with {ready.reason}: {printable(ready.message)}"


def explain_hint(obj: Resource) -> str:
    return (
        f"See why with `sandboxctl explain -n {obj.namespace} {obj.info.kind.lower()}/{obj.name}`."
    )


async def _next_version(client: Client, obj: R) -> R | None:
    kind, version = type(obj), obj.metadata.resource_version
    events = client.watch(
        kind, obj.namespace, EVERYTHING, after=version, seconds=300, name=obj.name
    )
    with contextlib.suppress(Expired, TooManyRequests, Unavailable):
        async with contextlib.aclosing(events):
            async for event in events:
                if event.type != "BOOKMARK":
                    return None if event.type == "DELETED" else kind.decode(event.object)
    await asyncio.sleep(_RECONNECT_SECONDS)
    return await client.find(kind, obj.key)
