"""What the API asks a sandbox for itself. Like any request, that wakes one which is idle."""

import contextlib
from collections.abc import AsyncIterator, Awaitable, Callable
from dataclasses import dataclass
from typing import TypeVar

import msgspec

from api.sandboxd import E2B_PREFIX
from dataplane import ports
from dataplane.proxy.http import ProxyError
from dataplane.router.auth import Caller, Peer
from dataplane.router.dispatcher import Dispatcher
from dataplane.router.e2b.errors import refused
from dataplane.router.e2b.records import Held
from dataplane.router.errors import NotDelivered, interrupted, timed_out
from dataplane.router.resolver import Backend
from dataplane.router.sandboxd_client import UNREACHABLE, Refusal, SandboxdClient
from dataplane.router.targets import Target
from dataplane.router.timeouts import IdleTimeout

T = TypeVar("T")

_TIMEOUT_SECONDS = 30
_LARGEST_RESPONSE_BYTES = 2**20
_OURSELVES = Peer("", is_port_forward=False)


@dataclass(frozen=True)
class SandboxdCalls:
    dispatcher: Dispatcher
    sandboxd: SandboxdClient

    async def get(self, held: Held, path: str, shape: type[T]) -> T:
        def send(backend: Backend) -> Awaitable[bytes]:
            return self.sandboxd.call(backend, "GET", E2B_PREFIX + path, _LARGEST_RESPONSE_BYTES)

        try:
            return msgspec.json.decode(await self._deliver(held, send), type=shape)
        except (ValueError, RecursionError):
            raise interrupted(held.id) from None

    @contextlib.asynccontextmanager
    async def frozen(self, held: Held) -> AsyncIterator[Backend]:
        async with contextlib.AsyncExitStack() as stack:

            async def send(backend: Backend) -> Backend:
                await stack.enter_async_context(self.sandboxd.request(backend, "POST", "/v1/pause"))
                return backend

            yield await self._deliver(held, send)

    async def _deliver(self, held: Held, send: Callable[[Backend], Awaitable[T]]) -> T:
        with self.dispatcher.track("http", "GET", _OURSELVES) as state:
            self.dispatcher.enter(state, target_in(held, ports.SANDBOXD_REST, E2B_PREFIX), Caller())
            await self.dispatcher.wake(state)
            try:
                async with IdleTimeout(_TIMEOUT_SECONDS):
                    result = await self.dispatcher.deliver(state, send)
            except Refusal as refusal:
                raise refused(f"The sandbox cannot do that: {refusal}") from None
            except TimeoutError:
                raise timed_out(held.id) from None
            except (NotDelivered, *UNREACHABLE):
                raise interrupted(held.id) from None
            state.status = 200
            return result


def target_in(held: Held, port: int, path: str) -> Target:
    if (key := held.claim.sandbox_key) is None:
        raise ProxyError(503, "NotReady", f"The sandbox has no pod yet: {held.id}")
    return Target(key, port, path)
