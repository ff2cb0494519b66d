import pytest

from tests.support.gadgets import Gadget


@pytest.fixture
async def gadgets(env):
    await env.cluster.install(Gadget)
