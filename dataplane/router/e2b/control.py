"""E2B's control calls. Each acts in the namespace of its key, and can name nothing outside it."""

import contextlib
import hashlib
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from typing import Any, NamedTuple, TypeAlias

import msgspec

from api import Key, SandboxClaim, SandboxForkSpec, SandboxKey
from api.clock import utc_now
from api.model import Json
from api.sandboxes import names
from dataplane.proxy.http import ProxyError, bad_request
from dataplane.router.e2b import requests
from dataplane.router.e2b.access import ACCESS, TRAFFIC, Access
from dataplane.router.e2b.creation import Creator, new_record, outlives
from dataplane.router.e2b.errors import refused
from dataplane.router.e2b.pausing import Pauser
from dataplane.router.e2b.pools import find_pool, require_honoured, size_of, template_of
from dataplane.router.e2b.records import Held, Record
from dataplane.router.e2b.requests import decode
from dataplane.router.e2b.responses import described, matching, page_of
from dataplane.router.e2b.sandboxd_calls import SandboxdCalls, target_in
from dataplane.router.e2b.snapshots import Snapshots
from dataplane.router.e2b.store import OURS, Store
from dataplane.router.e2b.traffic import link_to

_COPY, _FILES_ONLY = "copy", "files"  # in a sandbox's metadata


class Call(NamedTuple):
    key: SandboxKey
    name: str
    """Of the sandbox or the template in the path."""
    body: bytes
    query: Mapping[str, str]
    idempotency_key: str
    facts: Json
    """What the handler adds to its audit record."""


class Reply(NamedTuple):
    status: int
    body: object = None
    headers: Mapping[str, str] | None = None


class _Sample(msgspec.Struct, rename="camel"):
    timestamp: datetime
    timestamp_unix: int
    cpu_count: int
    cpu_used_pct: float
    mem_used: int
    mem_cache: int
    mem_total: int
    disk_used: int
    disk_total: int


Handler: TypeAlias = Callable[[Any, Call], Awaitable[Reply]]


@dataclass(frozen=True)
class Control:
    store: Store
    access: Access
    creator: Creator
    snapshots: Snapshots
    pauser: Pauser
    calls: SandboxdCalls
    domain: str

    async def create(self, call: Call) -> Reply:
        asked, key = decode(call.body, requests.Create), call.key
        call.facts["template"] = asked.template_id[:253]
        record, env = _record_for(asked, call), asked.env_vars or {}
        if pool := await find_pool(self.store, Key(key.namespace, asked.template_id)):
            await require_honoured(self.store, pool.key, asked)
            held = await self.creator.claim(key, pool.name, record, env, call.idempotency_key)
        else:
            [taken, *_] = await self.snapshots.named(key.namespace, asked.template_id)
            spec = SandboxForkSpec(snapshot=taken.snapshot.name)
            [held] = await self.creator.fork(key, spec, record, env, call.idempotency_key)
        async with self._kept_only_if_honoured(held, call):
            if pool is None:
                await require_honoured(self.store, held.claim.pool_key, asked)
            if record.on_timeout == "suspend":
                await self.pauser.require_volume(held)
        call.facts["claim"] = held.id
        return Reply(201, self._opened(held, key))

    @contextlib.asynccontextmanager
    async def _kept_only_if_honoured(self, held: Held, call: Call) -> AsyncIterator[None]:
        try:
            yield
        except BaseException as error:
            if isinstance(error, ProxyError) or not call.idempotency_key:
                await self.store.delete(self.store.claims, held.claim)
            raise

    async def list_sandboxes(self, call: Call) -> Reply:
        now, claims = (
            utc_now(),
            await self.store.client.list(SandboxClaim, call.key.namespace, OURS),
        )
        served = (c for c in claims if c.sandbox_key and names.AWAITING_FILES not in c.annotations)
        found = matching([held for claim in served if (held := Held.of(claim, now))], call.query)
        page, headers = page_of(found, lambda held: (held.record.started_at, held.id), call.query)
        return Reply(200, [self._described(held) for held in page], headers)

    async def get(self, call: Call) -> Reply:
        return Reply(200, self._described(await self._named(call)))

    async def kill(self, call: Call) -> Reply:
        await self.store.delete(self.store.claims, (await self._named(call)).claim)
        return Reply(204)

    async def connect(self, call: Call) -> Reply:
        held, asked = await self._named(call), decode(call.body, requests.Connect)

        def connected(record: Record) -> Record:
            extended = record.running_for(asked.timeout or requests.DEFAULT_TIMEOUT, utc_now())
            is_longer = record.paused or extended.ends_at > record.ends_at
            return (extended if is_longer else record).known_to(call.key)

        resumed = await self.pauser.resume(held, connected, asked.memory)
        return Reply(201 if held.record.paused else 200, self._opened(resumed, call.key))

    async def timeout(self, call: Call) -> Reply:
        held, seconds = await self._named(call), decode(call.body, requests.Timeout).timeout

        def with_timeout(record: Record) -> Record:
            if record.paused:
                raise ProxyError(409, "Paused", "The sandbox is paused; connect to it first.")
            if record.latest and seconds > (record.latest - utc_now()).total_seconds():
                raise outlives(f"until {record.latest:%FT%TZ}")
            return record.running_for(seconds, utc_now())

        await self.store.update(held, with_timeout)
        return Reply(204)

    async def retention(self, call: Call) -> Reply:
        held, asked = await self._named(call), decode(call.body, requests.PausedRetention)
        await self.store.update(held, lambda r: r.replace(retention=asked.paused_retention_seconds))
        return Reply(204)

    async def pause(self, call: Call) -> Reply:
        held, asked = await self._named(call), decode(call.body, requests.Pause)
        await self.pauser.pause(held, keep_memory=asked.memory)
        return Reply(204)

    async def fork(self, call: Call) -> Reply:
        held, asked = await self._named(call), decode(call.body, requests.Fork)
        await self._require_nothing_in_memory(held, "fork")
        record = new_record(call.key, asked.timeout).replace(
            metadata=held.record.metadata,
            on_timeout=held.record.on_timeout,
            auto_resume=held.record.auto_resume,
            retention=held.record.retention,
        )
        spec = SandboxForkSpec(sandbox=target_in(held, 0, "").key.name, count=asked.count)
        forks = await self.creator.fork(call.key, spec, record, {})
        opened = [{"sandbox": self._opened(each, call.key)} for each in forks]
        call.facts["made"] = [each.id for each in forks]
        return Reply(201, opened)

    async def snapshot(self, call: Call) -> Reply:
        held, asked = await self._named(call), decode(call.body, requests.Snapshot)
        if asked.memory:
            await self._require_nothing_in_memory(held, "snapshot")
        taken = await self.snapshots.take(call.key, held, asked.name)
        call.facts["made"] = [taken.snapshot.name]
        return Reply(201, taken.described())

    async def list_snapshots(self, call: Call) -> Reply:
        found = [
            each
            for each in await self.snapshots.all(call.key.namespace)
            if call.query.get("sandboxID") in (None, each.record.sandbox_id)
            and each.has_name(call.query.get("name", each.snapshot.name))
        ]
        page, headers = page_of(found, lambda t: (t.record.taken_at, t.snapshot.name), call.query)
        return Reply(200, [each.described() for each in page], headers)

    async def delete_snapshot(self, call: Call) -> Reply:
        await self.snapshots.delete(call.key.namespace, call.name)
        return Reply(204)

    async def metrics(self, call: Call) -> Reply:
        held, span = await self._named(call), [call.query.get(end, "") for end in ("start", "end")]
        if not all(re.fullmatch("[0-9]{0,12}", each) for each in span):
            raise bad_request("start and end are in Unix seconds.")
        samples = (
            [] if held.record.paused else await self.calls.get(held, "/history", list[_Sample])
        )
        start, end = int(span[0] or 0), int(span[1] or 10**12)
        return Reply(200, [each for each in samples if start <= each.timestamp_unix <= end])

    async def link(self, call: Call) -> Reply:
        held, asked = await self._named(call), decode(call.body, requests.Link)
        call.facts.update(port=asked.port, seconds=asked.seconds)
        token = self.access.token(held, call.key, str(asked.port), int(time.time()) + asked.seconds)
        return Reply(201, {"url": link_to(held, asked.port, self.domain, token)})

    async def network(self, call: Call) -> Reply:
        await self._named(call)
        raise refused(f"The network cannot be changed: {requests.BY_POLICY}.")

    async def _require_nothing_in_memory(self, held: Held, what: str) -> None:
        if held.record.metadata.get(_COPY) == _FILES_ONLY:
            return
        if await self.calls.get(held, "/memory", bool):
            raise refused(
                f"A {what} here copies files and not memory, so it would lack this sandbox's"
                " running commands and its cells' variables. If the files are enough, create"
                " sandboxes from create_snapshot(mode='filesystem'), or give the source"
                f" metadata={{'{_COPY}': '{_FILES_ONLY}'}} when you create it."
            )

    async def _named(self, call: Call) -> Held:
        return await self.store.get(Key(call.key.namespace, call.name))

    def _described(self, held: Held) -> Json:
        return described(held, size_of(template_of(self.store, held.claim.pool_key)), self.domain)

    def _opened(self, held: Held, key: SandboxKey) -> Json:
        tokens = {"envdAccessToken": ACCESS, "trafficAccessToken": TRAFFIC}
        issued = {name: self.access.token(held, key, purpose) for name, purpose in tokens.items()}
        return self._described(held) | issued


def _record_for(asked: requests.Create, call: Call) -> Record:
    if asked.is_public and not call.key.spec.allow_public_traffic:
        detail = f"The key {call.key.name} may not open ports to anyone. Use a link, or a token."
        raise ProxyError(403, "Forbidden", detail)
    digest = hashlib.sha256(msgspec.json.encode(asked, order="sorted")).hexdigest()
    pausing: Any = "freeze" if asked.auto_pause_memory else "suspend"
    return new_record(call.key, asked.timeout).replace(
        metadata=asked.metadata or {},
        on_timeout=pausing if asked.auto_pause else "kill",
        auto_resume=asked.resumes_by_itself,
        retention=asked.paused_retention_seconds,
        public=asked.is_public,
        request=digest if call.idempotency_key else "",
    )


# By method and path. Older SDKs leave out /v2.
_ONE = "(?:/v2)?/sandboxes/([^/]+)"
ROUTES: dict[str, Handler] = {
    "POST (?:/v2)?/sandboxes()": Control.create,
    "GET (?:/v2)?/sandboxes()": Control.list_sandboxes,
    f"GET {_ONE}": Control.get,
    f"DELETE {_ONE}": Control.kill,
    f"POST {_ONE}/(?:connect|resume)": Control.connect,
    f"POST {_ONE}/timeout": Control.timeout,
    f"PUT {_ONE}/paused-retention": Control.retention,
    f"POST {_ONE}/pause": Control.pause,
    f"POST {_ONE}/fork": Control.fork,
    f"POST {_ONE}/snapshots": Control.snapshot,
    f"GET {_ONE}/metrics": Control.metrics,
    f"POST {_ONE}/links": Control.link,
    f"PUT {_ONE}/network": Control.network,
    "GET /snapshots()": Control.list_snapshots,
    "DELETE /templates/(.+)": Control.delete_snapshot,
}
