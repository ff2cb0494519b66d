"""A cache of the labelled Secrets in each namespace whose policies have credentials.

RBAC lets the gateway read Secrets only there, so each such namespace has a watch of its own.
"""

import asyncio
import contextlib
from collections.abc import Callable, Hashable, Iterable

from cachetools import TTLCache

from api import ApiError, Client, Key, SandboxPolicy, Secret, Selector
from api.sandboxes import names
from controller import Cache, Permission
from informers import Change, Informer, Scope

SECRET_PERMISSION = Permission(Secret, "list", "watch")

_LABELLED = Selector.of({names.CREDENTIAL: "true"})
_OLD_VALUES_SECONDS = 3600
_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.1, 5


class CredentialSecrets:
    """Starts and stops a namespace's informer as its policies gain and lose credentials."""

    def __init__(self, client: Client, cache: Cache) -> None:
        self._client, self._cache = client, cache
        self._informers: dict[str, Informer[Secret]] = {}
        self._handlers: list[Callable[[str], None]] = []
        self._replaced: TTLCache[Key, Secret] = TTLCache(10_000, _OLD_VALUES_SECONDS)
        self._edited = asyncio.Queue[str]()
        cache.track(SandboxPolicy).subscribe(self._note_policy)

    def subscribe(self, handler: Callable[[str], None]) -> None:
        """Call `handler` with a namespace whose Secrets have changed, or have become readable."""
        self._handlers.append(handler)

    def is_readable(self, namespace: str) -> bool:
        informer = self._informers.get(namespace)
        return informer is not None and informer.synced.is_set()

    def get(self, key: Key) -> Secret | None:
        """Call it only for a namespace that is readable."""
        return self._informers[key.namespace].store.get(key)

    def previous(self, key: Key) -> Secret | None:
        """What it held before its last change, if that was recent."""
        return self._replaced.get(key)

    async def wait_until_readable(self, seconds: float) -> None:
        """For every namespace in use, but for so long at most: one must not hold up the others."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._edited.empty() or not all(map(self.is_readable, self._informers)):  # noqa: ASYNC110
                    await asyncio.sleep(_FIRST_RETRY_SECONDS)

    async def run(self) -> None:
        watches: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                namespace = await self._edited.get()
                in_use = self._cache.lookup(SandboxPolicy, _by_namespace_if_in_use, namespace)
                if in_use and namespace not in watches:
                    informer = Informer(self._client, Secret, Scope(namespace, _LABELLED))
                    self._informers[namespace] = informer
                    watches[namespace] = tasks.create_task(self._watch(namespace, informer))
                elif namespace in watches and not in_use:
                    watches.pop(namespace).cancel()
                    del self._informers[namespace]

    async def _watch(self, namespace: str, informer: Informer[Secret]) -> None:
        await self._until_allowed(namespace)
        informer.subscribe(self._note_secret)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(informer.run())
            await informer.synced.wait()
            self._notify(namespace)

    async def _until_allowed(self, namespace: str) -> None:
        """The controller sees the policy when we do, so its RoleBinding is a moment behind."""
        pause = _FIRST_RETRY_SECONDS
        while True:
            with contextlib.suppress(ApiError):
                await self._client.list(Secret, namespace, _LABELLED)
                return
            await asyncio.sleep(pause)
            pause = min(2 * pause, _MAX_RETRY_SECONDS)

    def _note_secret(self, change: Change[Secret]) -> None:
        if change.old and (change.new is None or change.new.data != change.old.data):
            self._replaced[change.old.key] = change.old
        self._notify(change.versions[0].namespace)

    def _notify(self, namespace: str) -> None:
        for handler in self._handlers:
            handler(namespace)

    def _note_policy(self, change: Change[SandboxPolicy]) -> None:
        for namespace in {
            name for each in change.versions for name in _by_namespace_if_in_use(each)
        }:
            self._edited.put_nowait(str(namespace))


def _by_namespace_if_in_use(policy: SandboxPolicy) -> Iterable[Hashable]:
    egress = policy.spec.egress
    return (policy.namespace,) if egress and egress.credentials else ()
