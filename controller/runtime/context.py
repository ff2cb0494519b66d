"""Everything a reconciler does to the world goes through its Context."""

from collections.abc import Callable, Iterable, Mapping, MutableMapping
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any, cast

import msgspec
from structlog.typing import FilteringBoundLogger

from api.client.client import Client, Propagation
from api.clock import utc_now
from api.conditions import Condition, Status
from api.mergepatch import changes, diff, pruned
from api.model import Json, Model, to_json
from api.resource import Key, R, Resource
from api.selectors import EVERYTHING, Selector
from controller.runtime.cache import Cache
from controller.runtime.errors import RetryError
from controller.runtime.events import Recorder
from controller.runtime.writer import Revision, Writer, revision_of

_TOUCHED_AT_VERSION = "sandbox.k8s.io/touched-at-version"


@dataclass
class Context:
    """One pass over one object.

    Patches are conditional on the version that was read, and are skipped if they are empty.
    A lost race raises Conflict, AlreadyExists or NotFound; let it go, and the pass runs again.
    """

    cache: Cache
    client: Client
    """For calls that the methods below lack. Its writes reach the cache only by the watch."""
    log: FilteringBoundLogger
    _writer: Writer
    _recorder: Recorder
    _wake_after: Callable[[float], None]
    _defer: Callable[[float], bool]
    _ensured: MutableMapping[Revision, bytes]
    _enqueue: Callable[[type[Resource], Iterable[Key]], None]
    now: datetime = field(default_factory=utc_now)
    """When the pass began."""
    _successors: dict[Revision, Resource] = field(default_factory=dict)

    def wake_at(self, moment: datetime) -> None:
        """Run again at this time at the latest, even if this pass goes on to fail."""
        self._wake_after((moment - utc_now()).total_seconds())

    def enqueue(self, kind: type[Resource], key: Key) -> None:
        """Have another object reconciled now, even if it waits for a retry."""
        self._enqueue(kind, (key,))

    def defer(self, seconds: float = 0.0) -> bool:
        """Put off work that nobody waits for: `if not ctx.defer(): await ...`.

        True means that a background pass will follow, `seconds` after the first pass that put it
        off. Changes that come meanwhile then share one write.
        """
        return self._defer(seconds)

    async def fetch(self, kind: type[R], key: Key) -> R | None:
        """Read from the API server, where acting on a stale cache would do harm."""
        return await self._writer.fetch(kind, key)

    async def fetch_all(
        self, kind: type[R], namespace: str | None, selector: Selector = EVERYTHING
    ) -> list[R]:
        return await self._writer.fetch_all(kind, namespace, selector)

    def latest(self, obj: R) -> R:
        """`obj` as this pass's own patches have left it."""
        while (successor := self._successors.get(revision_of(obj))) is not None:
            obj = cast(R, successor)
        return obj

    async def create(
        self, obj: R, extra: Mapping[str, Any] | None = None, *, strict: bool = False
    ) -> R:
        """`extra` is merged in, for fields that the type does not model.

        With `strict`, a field that the API server does not know raises Invalid, and is not dropped.
        """
        return await self._writer.create(obj, extra, strict)

    async def patch(self, obj: R, patch: Mapping[str, Any]) -> R:
        """Apply a JSON merge patch."""
        return await self._patch(self.latest(obj), patch, "")

    async def touch(self, obj: R) -> R:
        """Move its version, so that any conditional write still in flight for it fails."""
        obj = self.latest(obj)
        mark = {_TOUCHED_AT_VERSION: obj.metadata.resource_version}
        return await self.patch(obj, {"metadata": {"annotations": mark}})

    async def set_status(self, obj: R, status: Model) -> R:
        obj = self.latest(obj)
        current = _status_of(obj)
        if status == current:
            return obj
        changed = diff(to_json(current) or {}, to_json(status))
        return await self._patch(obj, {"status": changed} if changed else {}, "status")

    async def set_condition(self, obj: R, condition: Condition) -> R:
        status = _status_of(self.latest(obj))
        if not isinstance(status, Status):
            raise TypeError(f"{type(obj).__name__}.status must be a Status to hold conditions")
        updated = status.with_conditions([condition], obj.metadata.generation, self.now)
        return await self.set_status(obj, updated)

    async def delete(self, obj: R, propagation: Propagation = "Background") -> R | None:
        """Delete this very object, never a successor. Return it if it is still terminating."""
        if obj.deleting:
            return obj
        return await self._writer.delete(obj, if_unchanged=False, propagation=propagation)

    async def delete_if_unchanged(self, obj: R, propagation: Propagation = "Background") -> None:
        """Delete it only if it is still exactly what the decision was based on."""
        if not obj.deleting:
            await self._writer.delete(self.latest(obj), if_unchanged=True, propagation=propagation)

    async def ensure(self, desired: R) -> R:
        """Create a child, or bring it in line. Others' labels and unmodelled fields stay."""
        current = self.cache.get(type(desired), desired.key)
        if current is None:
            current = await self.create(desired)
        else:
            _require_same_controller(current, desired)
            if self._ensured.get(revision_of(current)) == msgspec.json.encode(desired):
                return current
            current = await self.patch(current, _alignment(current, desired))
        # Server defaults can make the two differ for ever. Remember that this version is right.
        self._ensured[revision_of(current)] = msgspec.json.encode(desired)
        return current

    def event(self, obj: Resource, reason: str, note: str, *, action: str = "Reconciling") -> None:
        """Record a Normal event, in the background."""
        self._recorder.record(obj, "Normal", reason, action, note)

    def warn(self, obj: Resource, reason: str, note: str, *, action: str = "Reconciling") -> None:
        """Record a Warning event, in the background."""
        self._recorder.record(obj, "Warning", reason, action, note)

    async def _patch(self, obj: R, patch: Mapping[str, Any], subresource: str) -> R:
        if not patch:
            return obj
        patched = await self._writer.patch(obj, patch, subresource)
        if revision_of(patched) != revision_of(obj):
            self._successors[revision_of(obj)] = patched
        return patched


def _status_of(obj: Resource) -> object:
    return cast(Any, obj).status


def _require_same_controller(current: Resource, desired: Resource) -> None:
    actual, wanted = current.controller_ref, desired.controller_ref
    if (actual and actual.uid) != (wanted and wanted.uid):
        holder = f"belongs to another {actual.kind}, {actual.name}" if actual else "has no owner"
        raise RetryError(
            "NameTaken", f"{current.info.kind} {current.key} already exists and {holder}"
        )


def _alignment(current: Resource, desired: Resource) -> Json:
    metadata = {
        "labels": changes(current.labels, desired.labels),
        "annotations": changes(current.annotations, desired.annotations),
    }
    return diff(_body(current), _body(desired)) | pruned({"metadata": metadata})


def _body(obj: Resource) -> Json:
    return {k: value for k, value in to_json(obj).items() if k not in ("metadata", "status")}
