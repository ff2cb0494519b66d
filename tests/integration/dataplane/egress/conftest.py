import asyncio

import pytest

from api import Client
from api.client.apply import apply, delete_manifest
from sandboxctl.install.credential_guard import credential_guard
from tests.support.gateway import GUARD_WARM_UP_SECONDS, GatewayHarness


async def for_the_guard(cluster, action):
    async with Client(cluster.kubeconfig) as client:
        for manifest in credential_guard():
            await action(client, manifest)
    if action is apply:
        await asyncio.sleep(GUARD_WARM_UP_SECONDS)  # what is created sooner counts as unchecked


@pytest.fixture(scope="package")
def guard(cluster):
    with asyncio.Runner() as runner:
        runner.run(for_the_guard(cluster, apply))
        yield
        runner.run(for_the_guard(cluster, delete_manifest))


@pytest.fixture
async def gateway(guard, sandboxes, tmp_path):
    async with GatewayHarness.set_up(sandboxes, tmp_path) as ready:
        yield ready
