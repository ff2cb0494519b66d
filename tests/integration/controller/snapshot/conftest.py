import contextlib

import pytest

from controller import Settings
from tests.support.machines import CSI_CLASSES, CSI_CRDS, Machines, install_guard
from tests.support.router import RouterHarness

SETTINGS = Settings(policies=True, hibernation=True, snapshots=True, csi_snapshots=True)


@pytest.fixture
async def copying(env):
    """`env`, with the controllers of snapshots, and nothing that runs or copies."""
    await env.cluster.install(*CSI_CRDS)
    await env.apply(CSI_CLASSES)
    await install_guard(env)
    await env.start_sandbox_controllers(SETTINGS)
    return env


@pytest.fixture
async def machines(copying):
    """Also a real sandboxd in each pod, and a router, which is `machines.router`."""
    async with (
        Machines(copying, csi=True).running() as running,
        contextlib.AsyncExitStack() as stack,
    ):
        running.router = RouterHarness(copying, stack)
        await running.router.start_router()
        yield running
