"""Answers the controller's probes: before each suspension, asks the sandbox whether it is in use.

The router does that because a policy lets nothing else in. With no answer, the sandbox stays up.
"""

import asyncio
from collections.abc import Hashable, Iterable
from typing import Literal

import aiohttp
import msgspec
import structlog
from yarl import URL

from api import Key, Model, SandboxActivity
from api.sandboxes.activity import ProbeResult, SecondsSince
from dataplane import ports
from dataplane.activity import ActivityReporter
from dataplane.router.directory import Directory
from dataplane.router.http_client import Broke
from dataplane.router.refusal import NotDelivered, Refusal

_SWEEP_SECONDS = 0.1
_RETRY_SECONDS = 1
_ANSWER_SECONDS = 5
_ASKED_AT_ONCE = 128
_LONGEST_ANSWER_BYTES = 1024


class _Usage(Model):
    version: Literal[1]
    seconds_since: SecondsSince


class Lookout:
    def __init__(
        self, directory: Directory, activities: ActivityReporter, session: aiohttp.ClientSession
    ) -> None:
        self._directory, self._activities, self._session = directory, activities, session
        self._asking: set[Key] = set()
        self._slots = asyncio.Semaphore(_ASKED_AT_ONCE)
        self._log = structlog.get_logger()
        activities.informer.store.add_index(_by_awaiting_probe)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                for activity in self._activities.informer.store.lookup(_by_awaiting_probe, True):
                    if activity.key not in self._asking:
                        self._asking.add(activity.key)
                        tasks.create_task(self._answer(activity))

    async def _answer(self, activity: SandboxActivity) -> None:
        try:
            async with self._slots:
                await self._activities.annotate(activity, (await self._probe(activity)).patch())
        except Exception as error:  # no one sandbox may stop the others' answers
            self._log.warning("cannot answer a probe", sandbox=str(activity.key), error=repr(error))
            await asyncio.sleep(_RETRY_SECONDS)
        finally:
            self._asking.discard(activity.key)

    async def _probe(self, activity: SandboxActivity) -> ProbeResult:
        assert activity.status.probe_requested_at
        result = ProbeResult(requested_at=activity.status.probe_requested_at)
        try:
            async with asyncio.timeout(_ANSWER_SECONDS):
                usage = msgspec.json.decode(await self._ask(activity.key), type=_Usage)
        except (msgspec.DecodeError, UnicodeDecodeError):
            why = "it cannot say whether it is in use, as it lacks this release's sandboxd"
        except (TimeoutError, Broke, NotDelivered, Refusal, aiohttp.ClientError):
            why = (
                f"the router got no answer from port {ports.SANDBOXD_HTTP} on whether it is in use"
            )
        else:
            return result.replace(seconds_since=usage.seconds_since)
        return result.replace(failure=why)

    async def _ask(self, key: Key) -> bytes:
        backend = await self._directory.find(key)
        host, port = f"{backend.pod_uid}.pod", ports.SANDBOXD_HTTP
        url, body = URL.build(scheme="http", host=host, port=port, path="/usage"), b""
        async with self._session.get(url, allow_redirects=False) as answer:
            while chunk := await answer.content.read(_LONGEST_ANSWER_BYTES - len(body)):
                body += chunk
        return body if answer.status == 200 else b""


def _by_awaiting_probe(activity: SandboxActivity) -> Iterable[Hashable]:
    return (True,) if activity.status.probe_requested_at and not activity.probe_response else ()
