"""HTTP/2 connections to pods. Each carries one call at a time, and is then kept for the next."""

import asyncio

from dataplane.router.directory import Directory
from dataplane.router.gate import DIAL_SECONDS, KEEPALIVE_SECONDS
from dataplane.router.http2 import Link
from dataplane.router.refusal import NotDelivered


class LinkPool:
    def __init__(self, directory: Directory) -> None:
        self._directory = directory
        self._idle: dict[tuple[str, int], dict[Link, asyncio.TimerHandle]] = {}

    async def take(self, pod_uid: str, port: int) -> Link:
        while idle := self._idle.get((pod_uid, port)):
            link = self._remove((pod_uid, port), next(reversed(idle)))
            if link.takes_calls:
                return link
            link.close()
        address = await self._directory.address_to_dial(pod_uid)
        try:
            async with asyncio.timeout(DIAL_SECONDS):
                return await Link.dial(address, port)
        except OSError:
            raise NotDelivered from None

    def give_back(self, pod_uid: str, port: int, link: Link) -> None:
        key = (pod_uid, port)
        self._idle.setdefault(key, {})[link] = asyncio.get_running_loop().call_later(
            KEEPALIVE_SECONDS, lambda: self._remove(key, link).close()
        )

    def close(self) -> None:
        for key, idle in list(self._idle.items()):
            for link in list(idle):
                self._remove(key, link).close()

    def _remove(self, key: tuple[str, int], link: Link) -> Link:
        self._idle[key].pop(link).cancel()
        if not self._idle[key]:
            del self._idle[key]
        return link
