"""A user of claims: it creates one, and learns by a watch when it is Ready."""

import asyncio
import contextlib
import json
import time
from collections.abc import AsyncIterator, Callable
from typing import NamedTuple

from api import Client, LocalReference, ObjectMeta, Pod, SandboxClaim, SandboxClaimSpec
from api.resource import R
from api.sandboxes import names
from api.selectors import EVERYTHING

_TIMEOUT_SECONDS = 300


class Served(NamedTuple):
    started: float
    ready: float
    claim: SandboxClaim

    @property
    def seconds(self) -> float:
        return self.ready - self.started

    @property
    def warm(self) -> bool:
        return self.claim.status.sandbox.name != self.claim.name


@contextlib.asynccontextmanager
async def watching(
    client: Client, kind: type[R], namespace: str, handle: Callable[[R], None]
) -> AsyncIterator[None]:
    """Call `handle` with each version that is stored during the block."""

    async def follow(after: str) -> None:
        while True:  # the server ends a watch that falls behind in a burst
            async for event in client.watch(kind, namespace, EVERYTHING, after=after, seconds=3600):
                if event.type == "BOOKMARK":
                    after = json.loads(bytes(event.object))["metadata"]["resourceVersion"]
                else:
                    handle(obj := kind.decode(event.object))
                    after = obj.metadata.resource_version

    async with contextlib.aclosing(client.pages(kind, namespace, EVERYTHING, 1)) as pages:
        now = (await anext(pages)).metadata.resource_version
    async with asyncio.TaskGroup() as tasks:
        following = tasks.create_task(follow(now))
        yield
        following.cancel()


class ClaimClient:
    def __init__(self, client: Client, kind: type[SandboxClaim], namespace: str) -> None:
        self._client = client
        self._kind = kind
        self._namespace = namespace
        self._waiting: dict[str, asyncio.Future[tuple[float, SandboxClaim]]] = {}

    def watching(self) -> contextlib.AbstractAsyncContextManager[None]:
        return watching(self._client, self._kind, self._namespace, self._see)

    async def claim(self, name: str, pool: str) -> Served:
        spec = SandboxClaimSpec(warm_pool_ref=LocalReference(name=pool))
        claim = self._kind(metadata=ObjectMeta(name=name, namespace=self._namespace), spec=spec)
        self._waiting[name] = seen = asyncio.get_running_loop().create_future()
        started = time.perf_counter()
        await self._client.create(claim)
        return Served(started, *await asyncio.wait_for(seen, _TIMEOUT_SECONDS))

    def _see(self, claim: SandboxClaim) -> None:
        if claim.ready and (waiting := self._waiting.pop(claim.name, None)):
            waiting.set_result((time.perf_counter(), claim))


class EvictionMarks:
    """When each pod was first seen without the mark that lets an autoscaler evict it."""

    def __init__(self) -> None:
        self._lost: dict[str, float] = {}

    def see(self, pod: Pod) -> None:
        if names.SAFE_TO_EVICT not in pod.annotations:
            self._lost.setdefault(pod.name, time.perf_counter())

    def lost_by(self, moment: float) -> int:
        return sum(lost <= moment for lost in self._lost.values())

    def longest_kept(self, served: list[Served]) -> float:
        """The longest that a pod kept it after its claim was Ready."""
        return max(self._lost[each.claim.status.sandbox.name] - each.ready for each in served)
