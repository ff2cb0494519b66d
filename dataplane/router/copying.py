"""One attempt at a SandboxCopy: wait for the pods, relay the bytes, and commit.

The source is read once, into the first target. The other targets are filled from that one. So all
get the same files, and the source pauses no longer for a hundred than for one.
"""

import asyncio
import contextlib
import socket
from collections.abc import Awaitable, Callable, Iterator
from dataclasses import dataclass

import msgspec

from api import Key
from api.sandboxd import CopyOutcome
from api.sandboxes.copy import CopyEnd, SandboxCopy
from api.sandboxes.hibernation import readable_record_of
from dataplane.activity import ActivityReporter
from dataplane.proxy.http import ProxyError
from dataplane.pump import pump
from dataplane.router.resolver import Backend
from dataplane.router.sandboxd_client import UNREACHABLE, Refusal, SandboxdClient

Step = Callable[[], Awaitable[None]]

_START_SECONDS = 600  # for a pod, which may need a restore first
_UNSEEN_SECONDS = 2  # for our cache to hear of a Sandbox
_STREAM_SECONDS = 1800
_STALL_SECONDS = 60
_CALL_SECONDS = 600
_CLEAN_UP_SECONDS = 2
_POLL_SECONDS, _SLOWEST_POLL_SECONDS = 0.002, 0.05
_LONGEST_PAUSE_MS = 2**31 - 1
_TARGETS_AT_ONCE = 4


class CopyFailed(Exception):
    def __init__(self, cause: str, *, may_pass: bool) -> None:
        super().__init__(cause)
        self.may_pass = may_pass


@dataclass
class Copying:
    copy: SandboxCopy
    attempt: int
    sandboxd: SandboxdClient
    activities: ActivityReporter

    async def run(
        self, slot: asyncio.Semaphore, *, before_commit: Step, while_paused: Step
    ) -> dict[str, int]:
        """Returns fields for the status. Raises CopyFailed."""
        ends = (self.copy.spec.source, *self.copy.spec.targets)
        with contextlib.ExitStack() as awake:
            for end in ends:
                awake.enter_context(self.activities.waking(self._key(end)))
            source, *targets = [await self._until_serving(end) for end in ends]
            if not targets:
                return await self._hold(source, while_paused)
            try:
                async with slot:
                    result = await self._stage(source, targets)
                await before_commit()
                seal = str(self.copy.spec.seal)
                await _for_each(targets, lambda to: self._call(to, "POST", f"/commit?seal={seal}"))
            except (CopyFailed, asyncio.CancelledError):
                await asyncio.gather(*map(self._discard, targets))
                raise
        return result

    async def _hold(self, source: Backend, while_paused: Step) -> dict[str, int]:
        with _blaming(source), await self._open(source, "/hold") as stream:
            if await asyncio.get_running_loop().sock_recv(stream, 1):
                # sandboxd ends a pause that takes too long, and we must not outwait it.
                ended = asyncio.get_running_loop().sock_recv(stream, 1)
                waits = [asyncio.ensure_future(each) for each in (ended, while_paused())]
                try:
                    done, _ = await asyncio.wait(waits, return_when="FIRST_COMPLETED")
                finally:
                    for each in waits:
                        each.cancel()
                    await asyncio.wait(waits)
                if waits[1] not in done:
                    await self._paused_ms(source, "")  # which raises the cause, if it knows one
                    raise CopyFailed("the pause was interrupted", may_pass=True)
                waits[1].result()
        return {"pausedMs": await self._paused_ms(source, "")}

    async def _stage(self, source: Backend, targets: list[Backend]) -> dict[str, int]:
        spec, [first, *others] = self.copy.spec, targets
        packed = spec.targets[0].packed
        result = await self._relay(source, f"packed={spec.source.packed}", first, packed)
        staged = f"staged={self._name}"
        await _for_each(others, lambda other: self._relay(first, staged, other, packed))
        return result

    async def _relay(
        self, source: Backend, what: str, target: Backend, packed: bool
    ) -> dict[str, int]:
        sending, size = f"-to-{target.sandbox_uid}", None
        # The target first, which ends whatever an earlier attempt is still sending it.
        with _blaming(target), await self._open(target, f"/receive?packed={packed}") as outlet:
            with _blaming(source):
                inlet = await self._open(source, f"{sending}/send?{what}")
            with inlet, contextlib.suppress(OSError):
                async with asyncio.timeout(_STREAM_SECONDS):
                    size = await pump(inlet.fileno(), outlet.fileno(), _STALL_SECONDS)
            with contextlib.suppress(OSError):
                outlet.shutdown(socket.SHUT_WR)
            # When one end fails, the other is only interrupted. Both are asked for the cause.
            outcomes = await asyncio.gather(
                self._paused_ms(source, sending),
                self._paused_ms(target, ""),
                return_exceptions=True,
            )
        errors = [each for each in outcomes if isinstance(each, BaseException)]
        if errors:
            raise min(errors, key=lambda error: getattr(error, "may_pass", False))
        if size is None or not isinstance(outcomes[0], int):
            raise CopyFailed("the copy was interrupted", may_pass=True)
        return {"sizeBytes": size, "pausedMs": outcomes[0]}

    async def _paused_ms(self, backend: Backend, suffix: str) -> int:
        """Waits for the stream's end, and raises why it failed."""
        said = await self._call(backend, "GET", suffix)
        try:
            seconds = msgspec.json.decode(said, type=CopyOutcome).paused_seconds
        except (ValueError, RecursionError):
            raise CopyFailed(f"{backend.sandbox.name} is no sandboxd", may_pass=False) from None
        return round(min(max(seconds * 1000, 0), _LONGEST_PAUSE_MS))

    async def _open(self, backend: Backend, rest: str) -> socket.socket:
        """A pod can be served before its sandboxd listens."""
        while True:
            try:
                async with asyncio.timeout(_STALL_SECONDS):
                    return await self.sandboxd.stream(backend, f"/v1/copies/{self._name}{rest}")
            except ConnectionRefusedError:
                if backend.pod.ready:
                    raise
                await asyncio.sleep(_SLOWEST_POLL_SECONDS)
                backend = self.sandboxd.resolver.for_copy(backend.sandbox, backend.sandbox_uid)

    async def _call(self, backend: Backend, method: str, rest: str) -> bytes:
        with _blaming(backend):
            async with asyncio.timeout(_CALL_SECONDS):
                return await self.sandboxd.call(backend, method, f"/v1/copies/{self._name}{rest}")

    async def _discard(self, target: Backend) -> None:
        with contextlib.suppress(CopyFailed, TimeoutError):  # sandboxd does so by itself, later
            await asyncio.wait_for(self._call(target, "DELETE", ""), _CLEAN_UP_SECONDS)

    async def _until_serving(self, end: CopyEnd) -> Backend:
        loop, key, resolver = asyncio.get_running_loop(), self._key(end), self.sandboxd.resolver
        began, pause = loop.time(), _POLL_SECONDS
        while True:
            waited, sandbox = loop.time() - began, resolver.sandbox(key)
            activity = sandbox and self.activities.of(sandbox)
            is_stopping = sandbox and readable_record_of(sandbox).hibernating
            try:
                backend = resolver.for_copy(key, end.uid)
                if not (is_stopping or (activity and not activity.awake)):
                    return backend
            except ProxyError as error:
                if error.reason not in ("NotReady", "Broken") and waited > _UNSEEN_SECONDS:
                    raise CopyFailed(error.detail, may_pass=False) from None
            if waited > _START_SECONDS:
                raise CopyFailed(f"sandbox {end.name} has no running pod", may_pass=False)
            self.activities.note(key)
            await asyncio.sleep(pause := min(pause * 1.5, _SLOWEST_POLL_SECONDS))

    def _key(self, end: CopyEnd) -> Key:
        return Key(self.copy.namespace, end.name)

    @property
    def _name(self) -> str:
        return f"{self.copy.uid}-{self.attempt}"


async def _for_each(targets: list[Backend], work: Callable[[Backend], Awaitable[object]]) -> None:
    """A few at a time. The first failure ends the rest."""
    waiting = iter(targets)

    async def worker() -> None:
        for target in waiting:
            await work(target)

    try:
        async with asyncio.TaskGroup() as tasks:
            for _ in range(min(_TARGETS_AT_ONCE, len(targets))):
                tasks.create_task(worker())
    except* CopyFailed as failures:
        raise failures.exceptions[0] from None


@contextlib.contextmanager
def _blaming(backend: Backend) -> Iterator[None]:
    try:
        yield
    except Refusal as refusal:
        cause = f"sandbox {backend.sandbox.name}: {refusal}"
        raise CopyFailed(cause, may_pass=refusal.may_pass) from None
    except (*UNREACHABLE, ProxyError):
        cause = f"sandbox {backend.sandbox.name}: the router gets no response from its sandboxd"
        raise CopyFailed(cause, may_pass=True) from None
