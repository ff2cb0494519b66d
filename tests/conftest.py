import os

import pytest
import uvloop


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": uvloop.new_event_loop}


@pytest.fixture(autouse=True)
def no_ambient_cluster(monkeypatch):
    """A test that forgets its kubeconfig must fail, not find the developer's cluster."""
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture
async def sandboxes(env):
    """`env`, with the sandbox controllers running."""
    await env.start_sandbox_controllers()
    return env
