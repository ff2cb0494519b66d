"""Ready-made faults for `Proxy.inject` and `Proxy.inject_event`."""

import json
from collections.abc import Awaitable, Callable

from envtest.proxy import Delivery, Fault, Forward, Reply

_REASONS = {403: "Forbidden", 409: "Conflict", 410: "Expired", 429: "TooManyRequests"}


def status_body(code: int, message: str = "") -> dict[str, object]:
    reason = _REASONS.get(code, "InternalError")
    return {
        "kind": "Status",
        "code": code,
        "reason": reason,
        "message": message or f"injected {code}",
    }


def refuse(code: int, message: str = "", retry_after: int | None = None) -> Fault:
    """Respond with an error. The API server never sees the request."""

    async def fault(forward: Forward) -> Reply:
        told = None if retry_after is None else str(retry_after)
        return Reply(code, json.dumps(status_body(code, message)).encode(), told)

    return fault


async def lose_reply(forward: Forward) -> None:
    """Carry the request out, then break the connection."""
    await forward()


async def drop(forward: Forward) -> None:
    """Break the connection. The API server never sees the request."""


def before(action: Callable[[], Awaitable[object]]) -> Fault:
    """Do something while the request is on its way, to lose it a race."""

    async def fault(forward: Forward) -> Reply:
        await action()
        return await forward()

    return fault


class Delayed:
    """Break the connection now, and keep the request until `deliver` is called."""

    def __init__(self) -> None:
        self._kept: list[Forward] = []

    async def __call__(self, forward: Forward) -> None:
        self._kept.append(forward)

    async def deliver(self) -> list[int]:
        """Return the API server's status codes."""
        kept, self._kept = self._kept, []
        return [(await forward()).code for forward in kept]


# For events


async def cut(event: bytes) -> Delivery:
    """Break the connection halfway through the event."""
    return Delivery(event[: len(event) // 2], "hang up")


async def silence(event: bytes) -> Delivery:
    """Leave the connection open, and never send on it again."""
    return Delivery(b"", "go silent")


async def expire(event: bytes) -> Delivery:
    """End the watch with the ERROR event that means "list again"."""
    error = {"type": "ERROR", "object": status_body(410, "too old resource version")}
    return Delivery(json.dumps(error).encode() + b"\n", "hang up")


async def inflate(event: bytes) -> Delivery:
    """Grow the event's object by 2 MB, in a field that no client knows."""
    decoded = json.loads(event)
    decoded["object"]["padding"] = "x" * 2_000_000
    return Delivery(json.dumps(decoded).encode() + b"\n")
