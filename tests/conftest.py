import os

import pytest
import uvloop
from hypothesis import HealthCheck, settings

from api.client import kubeconfig

# The longest group goes first, and beside it those that mostly wait.
FIRST = {"product": 0, "hibernation": 1, "faults": 2, "bare": 3, "e2e": 4}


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
    items.sort(key=lambda item: FIRST.get(item.path.parent.name, len(FIRST)))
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


@pytest.fixture(autouse=True)
def cheap_handshakes(monkeypatch):
    """A test opens dozens of connections on loopback, and some systems prefer a costly curve."""
    make = kubeconfig._tls_context

    def with_x25519(settings):
        (tls := make(settings)).set_ecdh_curve("X25519")
        return tls

    monkeypatch.setattr(kubeconfig, "_tls_context", with_x25519)


@pytest.fixture
async def sandboxes(env):
    """`env`, with the sandbox controllers running."""
    await env.start_sandbox_controllers()
    return env
