"""A pytest plugin that delays the controllers' requests and events at random: `-p tests.lag`.

A test that passes only while they are quick then fails often, and not once in a hundred runs.
"""

import asyncio
import random

import pytest

from envtest.proxy import Proxy


def _pause():
    return asyncio.sleep(random.uniform(0, random.choices([0, 0.04, 0.2], [10, 9, 1])[0]))


@pytest.fixture(autouse=True)
def lagging_proxy(monkeypatch):
    forward, pass_on = Proxy._forward, Proxy._pass_on

    async def forward_late(self, call):
        if call.plural != "leases":
            await _pause()
        return await forward(self, call)

    async def pass_on_late(self, event, watch):
        if random.random() < 0.15:
            await _pause()
        await pass_on(self, event, watch)

    monkeypatch.setattr(Proxy, "_forward", forward_late)
    monkeypatch.setattr(Proxy, "_pass_on", pass_on_late)
