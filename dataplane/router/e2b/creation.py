"""Makes sandboxes: a claim on a pool, or forks of a sandbox or a snapshot.

Until its caller can be told of it, a claim has a short deadline. So a sandbox whose caller or
replica has gone is deleted, at once if this code can, and otherwise by the controller.
"""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Collection, Coroutine, Mapping, Sequence
from datetime import datetime, timedelta
from typing import Any, Generic

from api import (
    AlreadyExists,
    ApiError,
    EnvVar,
    Key,
    Lifecycle,
    LocalReference,
    ObjectMeta,
    Resource,
    SandboxClaim,
    SandboxClaimSpec,
    SandboxFork,
    SandboxForkSpec,
    SandboxKey,
    SandboxSnapshot,
)
from api.clock import later, time_span, utc_now
from api.resource import R
from api.sandboxes import names
from api.sandboxes.claim import FATAL_REASONS, is_bad_image
from api.sandboxes.command_env import encode_command_env
from api.sandboxes.idle import seconds_in
from api.sandboxes.policy import POLICY_FAULTS
from dataplane.proxy.http import ProxyError, bad_request
from dataplane.router.e2b.errors import limit_reached
from dataplane.router.e2b.records import Held, Record, annotation_for, new_id, record_of
from dataplane.router.e2b.requests import DEFAULT_TIMEOUT
from dataplane.router.e2b.store import Store, by_api_key
from informers import Informer

_WAIT_SECONDS = 240
# As long as the SDKs' default timeout, so that most creates need no second write.
_UNCONFIRMED = timedelta(seconds=DEFAULT_TIMEOUT)
_TOLERANCE = timedelta(seconds=1)
_BUSY = 503
_NEVER_STARTS = FATAL_REASONS | {*POLICY_FAULTS, "RuntimeClassNotFound"}


def new_record(key: SandboxKey, timeout: int | None) -> Record:
    now, lifetime = utc_now(), seconds_in(key.spec.max_lifetime or "")
    if timeout and lifetime and timeout > lifetime:
        raise outlives(key.spec.max_lifetime or "")
    seconds = timeout or DEFAULT_TIMEOUT
    latest = later(now, time_span(lifetime)) if lifetime else None
    record = Record(started_at=now, ends_at=now, timeout=seconds, latest=latest, keys=(key.name,))
    return record.running_for(seconds, now)


def outlives(limit: str) -> ProxyError:
    return bad_request(f"The timeout ends after the sandbox's longest life, which is {limit}.")


class Quota(Generic[R]):
    """Holds a key to its limit on one kind, across replicas.

    A replica counts before it creates, and again once its watch has shown what it created. By then
    it has seen all that came earlier, so the last of any race counts them all. Both may lose.
    """

    def __init__(self, store: Store, informer: Informer[R], what: str) -> None:
        self._store, self._informer, self._what = store, informer, what
        self._coming: dict[Key, list[str]] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    def check(self, key: SandboxKey, most: int, coming: Collection[str] = ()) -> None:
        now, made = utc_now(), self._informer.store.lookup(by_api_key, key.key)
        if len({*coming, *(each.name for each in made if _counts(each, now))}) > most:
            raise limit_reached(key.name, most, self._what)

    @contextlib.asynccontextmanager
    async def making(
        self, key: SandboxKey, most: int, ids: Sequence[str], *, for_retry: bool = False
    ) -> AsyncIterator[None]:
        """They are deleted if the block fails. With `for_retry`, not if a retry may use them."""
        self.check(key, most, [*self._coming.get(key.key, ()), *ids])
        self._coming.setdefault(key.key, []).extend(ids)
        try:
            async with asyncio.timeout(_WAIT_SECONDS):
                yield
        except BaseException as error:
            is_final = isinstance(error, ProxyError) and error.status != _BUSY
            if is_final or not for_retry:
                await self.surely(self._discard(key.namespace, ids, for_retry))
            if isinstance(error, TimeoutError):
                detail = f"It was not ready after {_WAIT_SECONDS} s."
                raise ProxyError(504, "Timeout", detail) from None
            raise
        finally:
            for each in ids:
                self._coming[key.key].remove(each)
            if not self._coming[key.key]:
                del self._coming[key.key]

    async def surely(self, work: Coroutine[Any, Any, None]) -> None:
        """It goes on if the caller leaves."""
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)
        await asyncio.shield(task)

    async def _discard(self, namespace: str, ids: Sequence[str], for_retry: bool) -> None:
        for name in ids:
            with contextlib.suppress(ApiError):  # its deadline remains
                made = await self._informer.refresh(Key(namespace, name))
                record = for_retry and made and record_of(made, Record)
                if made and not (
                    record and record.confirmed
                ):  # or another attempt has given it out
                    await self._store.delete(self._informer, made)


def _counts(obj: Resource, now: datetime) -> bool:
    return bool(Held.of(obj, now)) if isinstance(obj, SandboxClaim) else not obj.deleting


async def created(store: Store, obj: R) -> R:
    """A caller that leaves waits for the response, or its clean-up could come before the create."""
    creating = asyncio.ensure_future(store.client.create(obj, strict=True))
    try:
        return await asyncio.shield(creating)
    except asyncio.CancelledError:
        with contextlib.suppress(ApiError):
            await creating
        raise


def marked(key: SandboxKey, name: str, annotations: Mapping[str, str]) -> ObjectMeta:
    labels = {names.API_KEY: key.name, names.ENV_FOR_COMMANDS: "true"}
    return ObjectMeta(name=name, namespace=key.namespace, labels=labels, annotations=annotations)


class Creator:
    def __init__(self, store: Store) -> None:
        self._store, self._quota = store, Quota(store, store.claims, "sandboxes")

    async def claim(
        self, key: SandboxKey, pool: str, record: Record, env: Mapping[str, str], retry_key: str
    ) -> Held:
        name, most = new_id("e", key, retry_key), key.spec.max_sandboxes
        earlier = retry_key and await self._earlier(Key(key.namespace, name), record)
        if earlier and earlier.record.confirmed:
            return earlier
        spec = SandboxClaimSpec(
            warm_pool_ref=LocalReference(name=pool),
            lifecycle=Lifecycle(shutdown_time=_unconfirmed(record), shutdown_policy="Delete"),
            env=tuple(EnvVar(name=variable, value=value) for variable, value in env.items()),
        )
        wanted = SandboxClaim(metadata=marked(key, name, annotation_for(record)), spec=spec)
        async with self._quota.making(key, most, [name], for_retry=bool(retry_key)):
            try:
                made = await created(self._store, wanted)
            except AlreadyExists:  # by an attempt that is under way, or whose response was lost
                made = await self._store.client.get(SandboxClaim, wanted.key)
            await self._store.until(self._store.claims, made, bool)
            self._quota.check(key, most)
            return await self._confirm(await self._until_ready(made), {})

    async def _earlier(self, key: Key, record: Record) -> Held | None:
        """What the same Idempotency-Key has made already."""
        if (held := await self._store.find(key)) and held.record.request != record.request:
            raise ProxyError(409, "Conflict", "That Idempotency-Key came with another request.")
        return held

    async def fork(
        self,
        key: SandboxKey,
        spec: SandboxForkSpec,
        record: Record,
        env: Mapping[str, str],
        retry_key: str = "",
    ) -> list[Held]:
        metadata = marked(key, new_id("e", key, retry_key), annotation_for(record))
        earlier = retry_key and await self._earlier(Key(key.namespace, metadata.name), record)
        if earlier and earlier.record.confirmed:
            return [earlier]
        fork = SandboxFork(metadata=metadata, spec=spec.replace(shutdown_time=_unconfirmed(record)))
        most, for_retry = key.spec.max_sandboxes, bool(retry_key)
        async with self._quota.making(key, most, fork.fork_names, for_retry=for_retry):
            if not earlier or names.AWAITING_FILES in earlier.claim.annotations:
                await self._run(fork)
            made = [
                await self._store.client.get(SandboxClaim, Key(key.namespace, name))
                for name in fork.fork_names
            ]
            ready = [await self._until_ready(claim) for claim in made]
            self._quota.check(key, most)
            return [await self._confirm(held, env) for held in ready]

    async def _run(self, fork: SandboxFork) -> None:
        is_ours = True
        try:
            fork = await created(self._store, fork)
            fork = await self._store.until(self._store.forks, fork, lambda f: f.status.finished)
        except AlreadyExists:
            is_ours = False
            raise ProxyError(
                _BUSY, "Busy", "An earlier attempt with that Idempotency-Key goes on."
            ) from None
        finally:
            if is_ours:  # this cancels one that is pending
                await self._quota.surely(self._forget(fork))
        require_success(fork)

    async def _forget(self, fork: SandboxFork) -> None:
        with contextlib.suppress(ApiError):  # its deadline remains
            await self._store.delete(self._store.forks, fork)

    async def _until_ready(self, made: SandboxClaim) -> Held:
        claim = await self._store.until(self._store.claims, made, _is_decided)
        if not (claim.ready and (held := Held.of(claim, utc_now()))):
            raise _failed(claim, "The sandbox cannot start")
        return held

    async def _confirm(self, held: Held, more_env: Mapping[str, str]) -> Held:
        """Its timeout counts from now."""
        record = held.record.running_for(held.record.timeout, utc_now())
        is_plain = record.on_timeout == "kill" and not (more_env or record.request)
        if held.record.confirmed or (is_plain and _has_deadline_of(held.claim, record)):
            return held
        env = {each.name: each.value for each in held.claim.spec.env} | dict(more_env)
        try:
            encode_command_env(env)
        except ValueError as error:
            raise bad_request(f"With those of the snapshot's sandbox, {error}") from None
        listed = [{"name": name, "value": value} for name, value in env.items()]
        return await self._store.update(
            held,
            lambda now: now if now.confirmed else record,
            {"env": listed} if more_env else None,
        )


def require_success(request: SandboxFork | SandboxSnapshot) -> None:
    if request.status.phase != "Succeeded":
        raise _failed(request, "The files cannot be copied")


def _failed(obj: Any, what: str) -> ProxyError:
    ready = obj.status.condition("Ready")
    return ProxyError(422, "Failed", f"{what} ({ready.reason}): {ready.message[:1000]}")


def _is_decided(claim: SandboxClaim) -> bool:
    ready = claim.status.condition("Ready")
    return bool(
        ready and (claim.ready or ready.reason in _NEVER_STARTS or is_bad_image(ready.message))
    )


def _unconfirmed(record: Record) -> datetime:
    end = record.started_at + _UNCONFIRMED
    return min(end, record.latest or end)


def _has_deadline_of(claim: SandboxClaim, record: Record) -> bool:
    has, wanted = claim.spec.lifecycle.shutdown_time, record.deletion
    return abs(has - wanted) < _TOLERANCE if has and wanted else has == wanted
