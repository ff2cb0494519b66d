"""An API server that is overloaded or failing at start is waited for."""

import asyncio
import math

import pytest

from envtest import faults
from tests.support import policy, ready_policy


@pytest.mark.parametrize("code", [429, 500])
@pytest.mark.parametrize("path", ["/api", "selfsubjectaccessreviews"])
async def test_a_manager_waits_for_a_busy_api_server(env, code, path):
    env.proxy.inject(lambda call: call.url.path.endswith(path), faults.refuse(code), times=2)
    assert (await env.start()).working.is_set()


async def test_a_manager_that_waits_for_the_api_server_can_be_stopped(env, monkeypatch):
    monkeypatch.setattr("controller.process.preflight._TIMEOUT_SECONDS", 1)
    env.proxy.inject(lambda call: True, faults.refuse(429, retry_after=30), times=math.inf)
    manager = env.manager()
    running = asyncio.create_task(manager.run(handle_signals=False))
    await env.eventually(lambda: asyncio.sleep(0, len(env.proxy.calls) > 2))
    manager.stop()
    await running
    assert not manager.working.is_set()


async def test_the_command_waits_for_a_busy_api_server_and_keeps_its_features(env, launch):
    env.proxy.inject(lambda call: call.url.path == "/api", faults.refuse(429), times=2)
    env.proxy.inject(lambda call: call.plural.endswith("reviews"), faults.refuse(429))
    log = (await launch()).log
    await ready_policy(env, policy())
    assert log.read_text().count("cannot start yet") == 2
