"""What the API keeps on a claim or a snapshot, and the IDs that name those. No I/O.

Records are stored, so later releases must be able to read them.
"""

import contextlib
import hashlib
import re
import secrets
from collections.abc import Mapping
from datetime import datetime
from typing import Literal, NamedTuple, TypeVar

import msgspec

from api import EMPTY, Key, Model, Resource, SandboxClaim, SandboxKey
from api.clock import later, micro_time, time_span
from api.model import Json
from api.sandboxes import names

M = TypeVar("M", bound=Model)

_ID = re.compile("[es]([0-9a-f]{16})([0-9a-f]{16})(-[0-9]{1,3})?")
_KEYS_KEPT = 16


def new_id(letter: Literal["e", "s"], key: SandboxKey, idempotency_key: str = "") -> str:
    """Its second half stands for the namespace, so no other team can have a host of this name."""
    own = _digest(key.uid, idempotency_key) if idempotency_key else secrets.token_hex(8)
    return letter + own + _digest(key.namespace, own)


def is_id_in(key: Key) -> bool:
    found = _ID.fullmatch(key.name)
    return found is not None and found[2] == _digest(key.namespace, found[1])


def _digest(*parts: str) -> str:
    return hashlib.sha256("/".join(parts).encode(errors="replace")).hexdigest()[:16]


class Pause(Model):
    at: datetime
    frozen: str | None = None
    """The container that holds its memory. None if it was suspended."""


class Record(Model):
    started_at: datetime
    ends_at: datetime
    """When its timeout passes."""
    timeout: int
    latest: datetime | None = None
    """The end of its key's maxLifetime."""
    metadata: Mapping[str, str] = EMPTY
    on_timeout: Literal["kill", "freeze", "suspend"] = "kill"
    auto_resume: bool = False
    retention: int | None = None
    """For how many seconds it is kept while it is paused."""
    public: bool = False
    paused: Pause | None = None
    keys: tuple[str, ...] = ()
    """Those that have been given its token. A signed URL does not say which it is from."""
    confirmed: bool = False
    """It has its real deadline. A plain create with the default timeout need not write this."""
    request: str = ""
    """The digest of the request that made it, if that had an Idempotency-Key."""

    @property
    def deletion(self) -> datetime | None:
        """The claim's shutdownTime. The controller deletes it then, even with no router."""
        end: datetime | None = self.ends_at
        if self.paused or self.on_timeout != "kill":
            since = self.paused.at if self.paused else self.ends_at
            end = later(since, time_span(self.retention)) if self.retention else None
        return min(filter(None, (end, self.latest)), default=None)

    @property
    def is_suspended(self) -> bool:
        return self.paused is not None and self.paused.frozen is None

    def running_for(self, seconds: int, now: datetime) -> "Record":
        end = later(now, time_span(seconds))
        return self.replace(ends_at=min(end, self.latest or end), paused=None)

    def known_to(self, key: SandboxKey) -> "Record":
        if key.name in self.keys:
            return self
        return self.replace(keys=(*self.keys, key.name)[-_KEYS_KEPT:])

    def patch(self, earlier: "Record") -> Json:
        deletion = self.deletion
        lifecycle = {"shutdownTime": deletion and micro_time(deletion), "shutdownPolicy": "Delete"}
        annotations = annotation_for(self)
        if self.is_suspended != earlier.is_suspended:
            annotations[names.REQUESTED_MODE] = "Suspended" if self.is_suspended else "Running"
        return {"metadata": {"annotations": annotations}, "spec": {"lifecycle": lifecycle}}


class SnapshotRecord(Model):
    sandbox_id: str
    taken_at: datetime
    name: str = ""


class Held(NamedTuple):
    """A sandbox of the API's. Its ID is its claim's name."""

    claim: SandboxClaim
    record: Record

    @classmethod
    def of(cls, claim: SandboxClaim | None, now: datetime) -> "Held | None":
        """None once it has been killed or has expired, even if the claim is still there."""
        if claim is None or (record := record_of(claim, Record)) is None:
            return None
        deletion = claim.spec.lifecycle.shutdown_time
        return None if deletion and now >= deletion else cls(claim, record)

    @property
    def id(self) -> str:
        return self.claim.name


def annotation_for(record: Model) -> dict[str, str]:
    return {names.E2B: msgspec.json.encode(record).decode()}


def record_of(obj: Resource, shape: type[M]) -> M | None:
    if is_id_in(obj.key) and names.API_KEY in obj.labels and not obj.deleting:
        with contextlib.suppress(KeyError, ValueError, RecursionError):
            record = msgspec.json.decode(obj.annotations[names.E2B], type=shape)
            times = (each for each in msgspec.structs.astuple(record) if isinstance(each, datetime))
            return record if all(each.tzinfo for each in times) else None
    return None
