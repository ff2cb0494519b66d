"""The leader runs the canaries now and then, and keeps the result where every replica sees it."""

import asyncio
import contextlib
from collections.abc import Mapping
from datetime import datetime, timedelta

import structlog

from api import (
    ApiError,
    Client,
    ConfigMap,
    Key,
    NetworkPolicy,
    ObjectMeta,
    Pod,
    Sandbox,
    Selector,
    SetupError,
    unpack,
)
from api.clock import utc_now
from api.core import WholePod
from controller import Manager, Permission
from controller.enforcement.canaries import LABELS, Canaries, Result
from informers import Change, Scope

RECORD = "agent-sandbox-network-check"
# In the controller's own namespace.
MONITOR_PERMISSIONS = (
    Permission(ConfigMap, "get", "list", "watch", "create", "patch"),
    Permission(Pod, "get", "list", "create", "delete"),
    Permission(Pod, "get", subresource="log"),
    Permission(NetworkPolicy, "list", "create", "delete"),
)

_UNENFORCED, _LAST_RESULT, _NEXT_CHECK = "unenforced", "lastResult", "nextCheck"
_WHILE_ENFORCED = timedelta(hours=1)
_WHILE_UNKNOWN = timedelta(minutes=10)
_WHILE_UNENFORCED = timedelta(minutes=2)
_START_SECONDS = 120
_PREFIX = "network-check"
_INHERITED = ("imagePullSecrets", "nodeSelector", "tolerations", "securityContext")

_log = structlog.get_logger(component="network-check")


class EnforcementMonitor:
    """Build it before the manager runs, so that no pod starts before the last result is read."""

    def __init__(self, manager: Manager, own_pod: WholePod) -> None:
        namespace, spec = own_pod.namespace, unpack(own_pod.spec)
        self._manager, self._key = manager, Key(namespace, RECORD)
        self._client = Client(manager.client.credentials)  # outlives the manager's, to clean up
        # What lets the controller's image run here lets the canaries run too.
        inherited = {name: spec[name] for name in _INHERITED if name in spec}
        image = spec["containers"][0]["image"]
        self._canaries = Canaries(
            self._client, namespace, image, _START_SECONDS, inherited, own_pod
        )
        self._changed = asyncio.Event()
        self._records = manager.informers.informer(ConfigMap, Scope(namespace, Selector.of(LABELS)))
        self._records.subscribe(self._note_change)

    def why_unenforced(self) -> str:
        return self._recorded.get(_UNENFORCED, "")

    async def run(self) -> None:
        """Until cancelled."""
        await self._manager.working.wait()
        async with self._client:
            while True:
                await self._until_due()
                try:
                    await self._record(await self._test())
                except Exception as error:  # sandboxes go on under the last result
                    _log.error("the check failed", error=str(error) or repr(error))
                    await asyncio.sleep(_WHILE_UNENFORCED.total_seconds())

    @property
    def _recorded(self) -> Mapping[str, str]:
        record = self._records.store.get(self._key)
        return record.data if record else {}

    async def _until_due(self) -> None:
        # Also ends if the time has passed, or is missing or malformed.
        with contextlib.suppress(TimeoutError, KeyError, TypeError, ValueError):
            while True:
                self._changed.clear()
                left = datetime.fromisoformat(self._recorded[_NEXT_CHECK]) - utc_now()
                async with asyncio.timeout(min(left, _WHILE_ENFORCED).total_seconds()):
                    await self._changed.wait()

    async def _test(self) -> Result:
        try:
            for pod in await self._client.list(Pod, self._key.namespace, Selector.of(LABELS)):
                if pod.name.startswith(_PREFIX):  # a leader was killed during its test
                    await self._client.delete(pod, grace_seconds=1)
            async with self._canaries.started(_PREFIX) as pair:
                return await self._canaries.judge(pair)
        except SetupError as error:
            return Result(None, error.cause)
        except ApiError as error:
            return Result(None, f"could not be checked: {error}")

    async def _record(self, result: Result) -> None:
        if result.enforced:
            _log.info("NetworkPolicy is enforced")
            unenforced, pause = "", _WHILE_ENFORCED
        elif result.enforced is None:  # that proves nothing, so an earlier proof stands
            _log.warning("cannot tell whether NetworkPolicy is enforced", cause=result.detail)
            unenforced = self.why_unenforced()
            pause = _WHILE_UNENFORCED if unenforced else _WHILE_UNKNOWN
        else:
            _log.error("no pod that needs a NetworkPolicy will start", cause=result.detail)
            unenforced, pause = result.detail, _WHILE_UNENFORCED
        data = {
            _UNENFORCED: unenforced,
            _LAST_RESULT: result.detail,
            _NEXT_CHECK: (utc_now() + pause).isoformat(timespec="seconds"),
        }
        if await self._client.find(ConfigMap, self._key):
            patch = {"metadata": {"labels": LABELS}, "data": data}
            stored = await self._client.patch(ConfigMap, self._key, patch)
        else:
            metadata = ObjectMeta(name=RECORD, namespace=self._key.namespace, labels=LABELS)
            stored = await self._client.create(ConfigMap(metadata=metadata, data=data))
        self._records.note_stored(stored)

    def _note_change(self, change: Change[ConfigMap]) -> None:
        self._changed.set()
        before, after = (each and each.data.get(_UNENFORCED) for each in (change.old, change.new))
        if bool(before) != bool(after):
            self._manager.enqueue(Sandbox, [each.key for each in self._manager.cache.list(Sandbox)])
