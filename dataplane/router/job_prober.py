"""Before each suspension, asks the sandbox on the controller's behalf whether a job is running.

The router asks because a policy lets nothing else in. With no response, the sandbox stays up.
"""

import asyncio
from collections.abc import Hashable, Iterable
from typing import Literal

import aiohttp
import msgspec
import structlog

from api import Key, Model, SandboxActivity
from api.sandboxes.activity import ProbeResult, SecondsSince
from dataplane import ports
from dataplane.activity import ActivityReporter
from dataplane.proxy.http import ProxyError
from dataplane.router.errors import NotDelivered
from dataplane.router.http_client import Interrupted, url_of
from dataplane.router.resolver import BackendResolver
from dataplane.router.targets import Target

_SWEEP_SECONDS = 0.1
_RETRY_SECONDS = 1
_TIMEOUT_SECONDS = 5
_PROBES_AT_ONCE = 128
_MAX_RESPONSE_BYTES = 1024


class _Usage(Model):
    version: Literal[1]
    seconds_since: SecondsSince


class JobProber:
    """Runs each probe that the controller requests, and records it in the SandboxActivity."""

    def __init__(
        self,
        resolver: BackendResolver,
        activities: ActivityReporter,
        session: aiohttp.ClientSession,
    ) -> None:
        self._resolver, self._activities, self._session = resolver, activities, session
        self._probing: set[Key] = set()
        self._slots = asyncio.Semaphore(_PROBES_AT_ONCE)
        activities.informer.store.add_index(_by_awaiting_probe)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                for activity in self._activities.informer.store.lookup(_by_awaiting_probe, True):
                    if activity.key not in self._probing:
                        self._probing.add(activity.key)
                        tasks.create_task(self._report(activity))

    async def _report(self, activity: SandboxActivity) -> None:
        try:
            async with self._slots:
                await self._activities.patch(activity, (await self._probe(activity)).patch())
        except Exception as error:  # no one sandbox may stop the others' probes
            structlog.get_logger().warning(
                "cannot report a probe's result", sandbox=str(activity.key), error=repr(error)
            )
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._probing.discard(activity.key)

    async def _probe(self, activity: SandboxActivity) -> ProbeResult:
        assert activity.status.probe_requested_at
        result = ProbeResult(requested_at=activity.status.probe_requested_at)
        try:
            async with asyncio.timeout(_TIMEOUT_SECONDS):
                usage = msgspec.json.decode(await self._get_usage(activity.key), type=_Usage)
        except (msgspec.DecodeError, UnicodeDecodeError):
            why = "it cannot say whether it is in use, as it lacks this release's sandboxd"
        except (TimeoutError, Interrupted, NotDelivered, ProxyError, aiohttp.ClientError):
            why = f"the router got no response to its probe on port {ports.SANDBOXD_HTTP}"
        else:
            return result.replace(seconds_since=usage.seconds_since)
        return result.replace(failure=why)

    async def _get_usage(self, key: Key) -> bytes:
        target, body = Target(key, ports.SANDBOXD_HTTP, "/usage"), b""
        url = url_of(await self._resolver.find(key), target)
        async with self._session.get(url, allow_redirects=False) as response:
            while chunk := await response.content.read(_MAX_RESPONSE_BYTES - len(body)):
                body += chunk
        return body if response.status == 200 else b""


def _by_awaiting_probe(activity: SandboxActivity) -> Iterable[Hashable]:
    return (True,) if activity.status.probe_requested_at and not activity.probe_response else ()
