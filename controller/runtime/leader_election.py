"""Leader election on a Lease. All timing is on the local monotonic clock, so skew is harmless."""

import asyncio
import math
import re
import socket
import time
import uuid
from dataclasses import KW_ONLY, dataclass

import structlog

from api.client.client import Client
from api.clock import micro_time, utc_now
from api.core import Lease, LeaseSpec
from api.errors import AlreadyExists, ApiError, Conflict, NotFound
from api.model import to_json
from api.resource import Key, ObjectMeta

SERVES_NAMESPACE = "sandbox.k8s.io/serves-namespace"
"""A label on the Lease of a manager that watches one namespace."""

_SHARDING = "_sharding"


class LeadershipLost(Exception):
    """This process can no longer be sure that it is the only one acting. It must exit."""


@dataclass(frozen=True)
class Election:
    """The Lease to hold. The namespace defaults to the pod's, or the kubeconfig context's."""

    name: str
    namespace: str | None = None
    _: KW_ONLY
    lease_seconds: int = 15
    renew_deadline_seconds: float = 10.0
    retry_seconds: float = 2.0

    def __post_init__(self) -> None:
        if not self.lease_seconds > self.renew_deadline_seconds > self.retry_seconds > 0:
            raise ValueError("an election needs lease > renew deadline > retry > 0")


class Elector:
    """Takes and renews one Lease.

    `leading` turns false before any other candidate may take the Lease: this process counts the
    renew deadline from when it sent its last renewal, and others count the longer lease from when
    they saw it.
    """

    def __init__(
        self,
        client: Client,
        election: Election,
        namespace: str,
        *,
        serves: str | None = None,
        sharding: bool = False,
    ) -> None:
        host, unique = socket.gethostname(), uuid.uuid4()
        self.identity = f"{host}_{unique}{_SHARDING if sharding else ''}"
        self.short_identity = (
            f"{re.sub('[^a-zA-Z0-9]', '-', host)[:50].strip('-')}_{unique.hex[:12]}".lstrip("_")
        )
        """It fits in the name of an annotation."""
        self.leader_shards: bool | None = None
        """Whether the last leader that it saw shares the work. None before the first."""
        self._labels = {SERVES_NAMESPACE: serves}
        self._client = client
        self._election = election
        self.key = Key(namespace, election.name)
        self._lease: Lease | None = None
        self._taken_until = -math.inf  # by someone else
        self._safe_until = -math.inf  # for us
        self._log = structlog.get_logger(component="leader", lease=str(self.key))

    @property
    def leading(self) -> bool:
        return time.monotonic() < self._safe_until

    def require_leadership(self) -> None:
        """A Lease does not fence, and a paused process does not notice. Check before each write."""
        if not self.leading:
            raise LeadershipLost(f"lost the Lease {self.key}")

    async def acquire(self) -> None:
        self._log.info("waiting to lead", identity=self.identity)
        while not await self._attempt():
            until_free = self._taken_until - time.monotonic()
            # A standby sees a release, or the last renewal, up to this late.
            retry = self._election.retry_seconds / 2
            await asyncio.sleep(until_free if 0 < until_free < retry else retry)
        self._log.info("leading")

    async def keep_renewing(self) -> None:
        """Runs on the main loop on purpose: a leader whose loop is stuck should lose the Lease."""
        while True:
            try:
                async with asyncio.timeout(self._safe_until - time.monotonic()):
                    await asyncio.sleep(self._election.retry_seconds)
                    self.require_leadership()
                    await self._attempt()
            except TimeoutError:
                self._safe_until = -math.inf
            self.require_leadership()

    async def release(self) -> None:
        """Hand over at once. Call it only when nothing of ours is still writing."""
        self._safe_until = -math.inf
        try:
            lease = await self._client.get(Lease, self.key)
            if lease.spec.holder_identity == self.identity:
                await self._write(lease, {"holderIdentity": "", "leaseDurationSeconds": 1})
        except ApiError as error:
            self._log.warning("could not release the Lease; it will lapse", error=error.message)

    async def _attempt(self) -> bool:
        started = time.monotonic()
        try:
            if not (self._lease and self._held_by_us()):
                self._observe(await self._client.find(Lease, self.key))
            if not self._held_by_us() and time.monotonic() < self._taken_until:
                self._safe_until = -math.inf
                return False
            self._lease = await self._claim()
            self.leader_shards = self.identity.endswith(_SHARDING)
        except ApiError as error:
            if not isinstance(error, AlreadyExists | Conflict | NotFound):
                self._log.warning("could not reach the Lease", error=error.message)
            if self._held_by_us():
                self._lease = None  # read it afresh next time
            return False
        # From when it was sent: others start their count no earlier than that.
        self._safe_until = started + self._election.renew_deadline_seconds
        return self.leading

    def _held_by_us(self) -> bool:
        return self._lease is not None and self._lease.spec.holder_identity == self.identity

    def _observe(self, lease: Lease | None) -> None:
        # A deleted Lease keeps the earlier deadline, because its holder may still be acting.
        if lease is not None and (self._lease is None or lease.spec != self._lease.spec):
            theirs = lease.spec.holder_identity not in ("", self.identity)
            duration = lease.spec.lease_duration_seconds or self._election.lease_seconds
            self._taken_until = time.monotonic() + duration if theirs else -math.inf
        if lease is not None and (holder := lease.spec.holder_identity):
            self.leader_shards = holder.endswith(_SHARDING)
        self._lease = lease

    async def _claim(self) -> Lease:
        now, lease = micro_time(utc_now()), self._lease
        spec = LeaseSpec(
            holder_identity=self.identity,
            lease_duration_seconds=self._election.lease_seconds,
            renew_time=now,
        )
        if lease is None:
            labels = {name: value for name, value in self._labels.items() if value}
            metadata = ObjectMeta(name=self.key.name, namespace=self.key.namespace, labels=labels)
            fresh = Lease(metadata=metadata, spec=spec.replace(acquire_time=now))
            return await self._client.create(fresh)
        if not self._held_by_us():
            spec = spec.replace(
                acquire_time=now, lease_transitions=lease.spec.lease_transitions + 1
            )
        return await self._write(lease, to_json(spec))

    async def _write(self, lease: Lease, spec: dict[str, object]) -> Lease:
        version = lease.metadata.resource_version
        patch = {"metadata": {"labels": self._labels}, "spec": spec}
        return await self._client.patch(Lease, self.key, patch, if_version=version)
