"""A pause that keeps memory is a freeze, and one that does not is a suspension.

The claim's record says which sandboxes are paused. Every replica keeps those frozen, by a request
that stays open, and pauses those whose timeout says so.
"""

import asyncio
import contextlib
from collections.abc import Callable, Hashable

from api import ApiError, Key, Pod, Sandbox, SandboxClaim
from api.clock import utc_now
from api.sandboxes import names
from api.sandboxes.workspace import workspace_of, workspace_outlives_pod
from dataplane.proxy.http import ProxyError
from dataplane.router.e2b.errors import refused
from dataplane.router.e2b.records import Held, Pause, Record
from dataplane.router.e2b.sandboxd_calls import SandboxdCalls, target_in
from dataplane.router.e2b.store import Store
from dataplane.router.resolver import BackendResolver
from dataplane.router.sandboxd_client import UNREACHABLE, Refusal
from informers import Change

_RETRY_SECONDS, _LONGEST_RETRY_SECONDS = 0.2, 10
_RECHECK_SECONDS = 30
_POLL_SECONDS = 0.02
_WAIT_SECONDS = 120
_HANDOVER_SECONDS = 5
_GONE = "gone"


class Pauser:
    def __init__(self, store: Store, resolver: BackendResolver, calls: SandboxdCalls) -> None:
        self._store, self._resolver, self._calls = store, resolver, calls
        self._duties: dict[Key, tuple[Hashable, asyncio.Task[None]]] = {}
        self._frozen: set[Key] = set()
        self._stopped = False
        store.claims.subscribe(self._follow)

    def stop(self) -> None:
        self._stopped = True
        for _, task in self._duties.values():
            task.cancel()

    async def pause(self, held: Held, *, keep_memory: bool) -> None:
        if held.record.paused:
            raise ProxyError(409, "Paused", "The sandbox is paused already.")
        if not keep_memory:
            await self._suspend(held)
            return
        async with self._calls.frozen(held) as backend:
            pause = Pause(at=utc_now(), frozen=_container_of(backend.pod))
            await self._store.update(
                held, lambda record: record.replace(paused=record.paused or pause)
            )
            with contextlib.suppress(ProxyError):  # it may have been resumed meanwhile
                await _until(lambda: held.claim.key in self._frozen, _HANDOVER_SECONDS)

    async def resume(
        self, held: Held, change: Callable[[Record], Record], keep_memory: bool
    ) -> Held:
        """`change` ends the pause. Raises ProxyError, having resumed it, if its memory is lost."""
        if held.record.paused and held.record.paused.frozen and not keep_memory:
            held = await self._suspend(held)
        pause: Pause | None = None

        def noting_pause(record: Record) -> Record:
            nonlocal pause
            pause = record.paused
            return change(record)

        held = await self._store.update(held, noting_pause)
        if pause and pause.frozen is None:
            await _until(lambda: self._is_serving(held), _WAIT_SECONDS)
            return held
        if pause and pause.frozen != self._container_now(held):
            raise ProxyError(
                409,
                "MemoryLost",
                "The sandbox lost its pod or its container while it was paused, and with that its"
                " memory. Connect again to go on with what its volume holds.",
            )
        return held

    async def require_volume(self, held: Held) -> None:
        sandbox = await self._store.client.get(Sandbox, target_in(held, 0, "").key)
        if not workspace_outlives_pod(sandbox):
            raise refused(
                f"Without its memory the sandbox would lose its files too, since its pool's"
                f" template has no volume at {workspace_of(sandbox)}."
            )

    async def _suspend(self, held: Held) -> Held:
        await self.require_volume(held)
        pause = Pause(at=utc_now())
        held = await self._store.update(held, lambda r: r.replace(paused=pause))

        def is_over() -> bool:
            sandbox = self._resolver.sandbox(target_in(held, 0, "").key)
            is_wanted = (now := self._store.cached(held.id)) and now.record.paused == pause
            return not (sandbox and is_wanted) or sandbox.status.is_true("Suspended")

        await _until(is_over, _WAIT_SECONDS)
        return await self._store.get(held.claim.key)

    def _is_serving(self, held: Held) -> bool:
        key, now = target_in(held, 0, "").key, self._store.cached(held.id)
        if now is None or now.record.paused or (sandbox := self._resolver.sandbox(key)) is None:
            return True  # there is nothing more to wait for
        is_asked = names.REQUESTED_MODE in now.claim.annotations
        return not (
            is_asked
            or sandbox.spec.operating_mode == "Suspended"
            or self._resolver.is_starting(key)
        )

    def _container_now(self, held: Held) -> str:
        running = held.claim.sandbox_key and self._resolver.running_pod(held.claim.sandbox_key)
        return _container_of(running[1]) if running and not running[1].deleting else ""

    def _follow(self, change: Change[SandboxClaim]) -> None:
        key, held = change.versions[-1].key, Held.of(change.new, utc_now())
        duty = _duty_of(held) if held and not self._stopped else None
        if key in self._duties and self._duties[key][0] != duty:
            self._duties.pop(key)[1].cancel()
        if held and duty and key not in self._duties:
            self._duties[key] = duty, asyncio.create_task(self._persist(held))

    async def _persist(self, held: Held) -> None:
        """Until the record changes, which cancels this."""
        attempt = self._keep_frozen if held.record.paused else self._pause_at_timeout
        pause = _RETRY_SECONDS
        while True:
            with contextlib.suppress(ProxyError, ApiError, Refusal, *UNREACHABLE):
                await attempt(held)
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_RETRY_SECONDS)

    async def _keep_frozen(self, held: Held) -> None:
        backend = await self._resolver.find(target_in(held, 0, "").key)
        async with self._calls.sandboxd.request(backend, "POST", "/v1/pause") as response:
            self._frozen.add(held.claim.key)
            try:
                while self._container_now(held) == _container_of(backend.pod):
                    with contextlib.suppress(TimeoutError):
                        await asyncio.wait_for(response.content.read(1), _RECHECK_SECONDS)
                        return
            finally:
                self._frozen.discard(held.claim.key)

    async def _pause_at_timeout(self, held: Held) -> None:
        await asyncio.sleep((held.record.ends_at - utc_now()).total_seconds())
        keeps_memory = held.record.on_timeout == "freeze"
        frozen = (self._container_now(held) or _GONE) if keeps_memory else None
        pause = Pause(at=held.record.ends_at, frozen=frozen)

        def if_still_due(record: Record) -> Record:
            is_due = record.ends_at == pause.at and not record.paused
            return record.replace(paused=pause) if is_due else record

        await self._store.update(held, if_still_due)


def _duty_of(held: Held) -> Hashable:
    claim, record = held
    if claim.sandbox_key and record.paused:
        return record.paused.frozen and (claim.uid, claim.sandbox_key, "freeze")
    pauses = claim.sandbox_key and record.confirmed and record.on_timeout != "kill"
    return (claim.uid, claim.sandbox_key, record.ends_at) if pauses else None


def _container_of(pod: Pod) -> str:
    """It changes when the pod is replaced, or one of its containers ends."""
    return f"{pod.uid} {sum(each.ends for each in pod.status.container_statuses)}"


async def _until(holds: Callable[[], object], seconds: float) -> None:
    try:
        async with asyncio.timeout(seconds):
            while not holds():  # noqa: ASYNC110
                await asyncio.sleep(_POLL_SECONDS)
    except TimeoutError:
        raise ProxyError(504, "Timeout", f"It is still under way after {seconds:g} s.") from None
