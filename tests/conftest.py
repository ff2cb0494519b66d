import os

import pytest
import uvloop
from hypothesis import HealthCheck, settings


@pytest.hookimpl(tryfirst=True)  # before Hypothesis loads the profile that the command line names
def pytest_configure(config):
    settings.register_profile(
        "quick",
        derandomize=config.getoption("hypothesis_seed") is None,  # or the seed would be ignored
        database=None,
        deadline=None,
        suppress_health_check=[HealthCheck.too_slow],
        max_examples=100,
        stateful_step_count=40,
    )
    quick = settings.get_profile("quick")
    settings.register_profile("thorough", quick, max_examples=2000, stateful_step_count=80)
    settings.load_profile("quick")


@pytest.hookimpl(tryfirst=True)  # before xdist reads the marks
def pytest_collection_modifyitems(items):
    """A file's tests go to one process, and so do those of a folder that shares a cluster."""
    for item in items:
        shared = item.path.parent.name in ("product", "bare")
        group = item.path.parent if shared else item.path
        item.add_marker(pytest.mark.xdist_group(f"{group.parent.name}-{group.stem}"))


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
