"""For policies with `waitForJobs`: asks a quiet sandbox whether it is still working.

The router does that because a policy lets nothing else in.
"""

import asyncio
from collections.abc import Hashable, Iterable, MutableMapping
from http import HTTPStatus

import aiohttp
from cachetools import TTLCache
from yarl import URL

from api import Key, SandboxActivity
from api.clock import utc_now
from dataplane import ports
from dataplane.activity import Activities
from dataplane.router.directory import Directory
from dataplane.router.http_client import Broke
from dataplane.router.refusal import NotDelivered, Refusal

_SWEEP_SECONDS = 0.25
_ANSWER_SECONDS = 5
_ASKED_AT_ONCE = 32
_LONGEST_ANSWER_BYTES = 256


class Lookout:
    def __init__(
        self, directory: Directory, activities: Activities, session: aiohttp.ClientSession
    ) -> None:
        self._directory, self._activities, self._session = directory, activities, session
        self._asked: MutableMapping[tuple[str, int], bool] = TTLCache(100_000, 60)
        self._slots = asyncio.Semaphore(_ASKED_AT_ONCE)
        activities.informer.store.add_index(_by_waiting_for_jobs)

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            while True:
                await asyncio.sleep(_SWEEP_SECONDS)
                now = utc_now()
                for activity in self._activities.informer.store.lookup(_by_waiting_for_jobs, True):
                    silence = (activity.uid, activity.metadata.generation)
                    if activity.spec.active_until <= now and silence not in self._asked:
                        self._asked[silence] = True
                        tasks.create_task(self._look(activity))

    async def _look(self, activity: SandboxActivity) -> None:
        """Anything but a clear no is a yes: a job may be why it is slow, or be about to start."""
        key, patience = activity.key, activity.status.suspend_after_seconds / 2
        try:
            async with asyncio.timeout(min(patience, _ANSWER_SECONDS)), self._slots:
                working = await self._has_jobs(key)
        except (TimeoutError, Broke, NotDelivered, aiohttp.ClientError):
            working = True
        except Refusal as refusal:
            working = refusal.status != HTTPStatus.NOT_FOUND
        if working:
            self._activities.note(key)

    async def _has_jobs(self, key: Key) -> bool:
        backend = await self._directory.find(key)
        host, port = f"{backend.pod_uid}.pod", ports.SANDBOXD_HTTP
        url, body = URL.build(scheme="http", host=host, port=port, path="/jobs"), b""
        async with self._session.get(url, allow_redirects=False) as answer:
            while chunk := await answer.content.read(_LONGEST_ANSWER_BYTES - len(body)):
                body += chunk
        return answer.status != 200 or b"".join(body.split()) != b'{"running":false}'


def _by_waiting_for_jobs(activity: SandboxActivity) -> Iterable[Hashable]:
    status = activity.status
    return (True,) if status.wait_for_jobs and status.state == "Running" and not status.held else ()
