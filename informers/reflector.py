"""List, then watch, forever; and list again when the watch cannot resume."""

import asyncio
import contextlib
import random
import time
from dataclasses import dataclass
from typing import Generic, Protocol

import msgspec
import structlog

from api.client.client import Client
from api.client.nesting import split_below
from api.errors import ApiError, Expired, MalformedObject, Unavailable
from api.resource import ObjectMeta, R, Resource
from api.selectors import Selector
from informers.callbacks import log_failure

_PAGE_SIZE = 500
_DECODES_BETWEEN_YIELDS = 200
_WATCH_SECONDS = (300, 600)  # random, so that watches do not all reconnect together
_FIRST_BACKOFF_SECONDS = 0.8
_LONGEST_BACKOFF_SECONDS = 30.0
_HEALTHY_AFTER_SECONDS = 10.0


class Unreadable(Resource):
    """Stands in for a stored object that does not fit its type."""

    error: str = ""


class _Identity(msgspec.Struct, rename="camel"):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""


class _Envelope(msgspec.Struct):
    metadata: _Identity


class Sink(Protocol):
    """What a reflector reports to. The informer is the only one."""

    def list_begins(self) -> None: ...
    async def replace(self, objects: list[Resource], version: int) -> None: ...
    def changed(self, obj: Resource) -> None: ...
    def deleted(self, obj: Resource) -> None: ...
    def advanced(self, version: int) -> None: ...


def version_of(obj: Resource) -> int:
    """resourceVersions are ordered within one kind, and only there."""
    return int(obj.metadata.resource_version)


@dataclass
class Reflector(Generic[R]):
    """Feeds a sink from list and watch. It outlasts any failure, and never skips a change.

    A watch resumes from the last version seen. If it cannot, a complete new list follows.
    """

    client: Client
    kind: type[R]
    namespace: str | None
    selector: Selector
    sink: Sink
    listing: bool = False
    _resume_from: str | None = None

    @property
    def needs_list(self) -> bool:
        return self._resume_from is None

    async def run(self) -> None:
        """Each call starts with a list."""
        self._resume_from = None
        log = structlog.get_logger(component="informer", kind=self.kind.info.kind)
        backoff = 0.0
        while True:
            started = time.monotonic()
            try:
                await self._watch(await self._resumable_version() or await self._list())
                backoff = 0.0
                continue
            except Expired as error:
                log.info("listing again", reason=error.message)
                self._resume_from, first_wait = None, 0.0
            except ApiError as error:
                log.warning("list or watch failed; retrying", error=error.message)
                first_wait = _FIRST_BACKOFF_SECONDS
            except Exception:
                log_failure("list or watch failed; listing again", kind=self.kind.info.kind)
                self._resume_from, first_wait = None, _FIRST_BACKOFF_SECONDS
            if time.monotonic() - started > _HEALTHY_AFTER_SECONDS:
                backoff = 0.0
            await asyncio.sleep(max(first_wait, backoff) * random.uniform(0.75, 1.0))
            backoff = min(_LONGEST_BACKOFF_SECONDS, 2 * max(backoff, _FIRST_BACKOFF_SECONDS))

    async def _resumable_version(self) -> str | None:
        """After etcd is restored, a watch from a version of the lost history gives no error.

        It is silent until the server reaches that number again. So ask where the server is, and
        after an outage list anyway: a restored server may already be past that number.
        """
        if self._resume_from is None:
            return None
        pages = self.client.pages(self.kind, self.namespace, self.selector, 1)
        try:
            async with contextlib.aclosing(pages):
                latest = (await anext(pages)).metadata.resource_version
        except Unavailable:
            self._resume_from = None
            raise
        if int(latest) < int(self._resume_from):
            self._resume_from = None
        return self._resume_from

    async def _list(self) -> str:
        self.listing = True
        self.sink.list_begins()
        try:
            try:
                objects, version = await self._read_snapshot(_PAGE_SIZE)
            except Expired:  # the continue token ran out, and would again
                objects, version = await self._read_snapshot(0)
            await self.sink.replace(objects, int(version))
        finally:
            self.listing = False
        self._resume_from = version
        return version

    async def _read_snapshot(self, page_size: int) -> tuple[list[Resource], str]:
        objects: list[Resource] = []
        async for page in self.client.pages(self.kind, self.namespace, self.selector, page_size):
            for item in page.items or ():
                objects.append(self._decode(item))
                if len(objects) % _DECODES_BETWEEN_YIELDS == 0:
                    await asyncio.sleep(0)
        return objects, page.metadata.resource_version

    async def _watch(self, after: str) -> None:
        started = time.monotonic()
        events = self.client.watch(
            self.kind,
            self.namespace,
            self.selector,
            after=after,
            seconds=random.randint(*_WATCH_SECONDS),
        )
        async with contextlib.aclosing(events):
            async for event in events:
                self._deliver(event.type, event.object)
        if self._resume_from == after and time.monotonic() - started < 1:
            raise Unavailable("the watch closed at once, with no event")

    def _deliver(self, event_type: str, encoded: msgspec.Raw) -> None:
        if event_type == "BOOKMARK":
            version = _identity(encoded).resource_version
        else:
            obj = self._decode(encoded)
            (self.sink.deleted if event_type == "DELETED" else self.sink.changed)(obj)
            version = obj.metadata.resource_version
        self.sink.advanced(int(version))
        self._resume_from = version

    def _decode(self, encoded: msgspec.Raw) -> Resource:
        try:
            return self.kind.decode(encoded)
        except MalformedObject as error:
            metadata = ObjectMeta(**msgspec.structs.asdict(_identity(encoded)))
            return Unreadable(metadata=metadata, error=str(error))


def _identity(encoded: msgspec.Raw) -> _Identity:
    try:
        return msgspec.json.decode(encoded, type=_Envelope).metadata
    except RecursionError:
        return msgspec.json.decode(split_below(bytes(encoded), 2)[0], type=_Envelope).metadata
