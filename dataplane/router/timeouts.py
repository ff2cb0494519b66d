"""How long the router waits for a sandbox."""

import asyncio
import math
import re
from collections.abc import Mapping
from typing import Any

DIAL_SECONDS = 2
# A network plugin may drop the first packets to a new pod, and TCP resends only after a second.
NEW_POD_DIAL_SECONDS = 0.1
KEEPALIVE_SECONDS = 30

_GRPC_UNITS = {"H": 3600, "M": 60, "S": 1, "m": 1e-3, "u": 1e-6, "n": 1e-9}
_GRPC_TIMEOUT = re.compile(f"([0-9]{{1,8}})([{''.join(_GRPC_UNITS)}])")


class IdleTimeout:
    """A timeout on silence, rather than on the whole of a long transfer.

    `async with` it raises TimeoutError unless `reset` is called in time. It can be entered again.
    """

    def __init__(self, silence_seconds: float, life_seconds: float = math.inf) -> None:
        self._loop = asyncio.get_running_loop()
        self._silence_seconds = silence_seconds
        self._end_of_life = self._loop.time() + life_seconds
        self._timeout: asyncio.Timeout | None = None

    async def __aenter__(self) -> None:
        self._timeout = await asyncio.timeout_at(self._deadline()).__aenter__()

    async def __aexit__(self, *error: Any) -> None:
        timeout, self._timeout = self._timeout, None
        assert timeout is not None
        await timeout.__aexit__(*error)

    def reset(self) -> None:
        if self._timeout and not self._timeout.expired():
            self._timeout.reschedule(self._deadline())

    def _deadline(self) -> float:
        return min(self._loop.time() + self._silence_seconds, self._end_of_life)


def request_timeout(headers: Mapping[str, str], cap: float) -> float:
    """How long the sandbox may be silent: X-Sandbox-Timeout, up to `cap`."""
    try:
        asked = float(headers.get("x-sandbox-timeout", "nan"))
    except ValueError:
        return cap
    return min(asked, cap) if 0 < asked < math.inf else cap


def grpc_timeout(headers: Mapping[str, str]) -> float:
    """The seconds that are left of a call's deadline."""
    given = _GRPC_TIMEOUT.fullmatch(headers.get("grpc-timeout", ""))
    return int(given[1]) * _GRPC_UNITS[given[2]] if given else math.inf
