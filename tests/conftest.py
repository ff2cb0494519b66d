import functools
import os
from pathlib import Path

import pytest
import structlog
import uvloop
from hypothesis import HealthCheck, settings

from api.client import kubeconfig

TESTS = Path(__file__).parent
# The tests of each of these folders share one cluster, and so one process.
SHARING_A_CLUSTER = ("e2e/product", "e2e/bare")
# The longest groups go first, so that the processes end together on the short tests of unit/.
ORDER = (
    "e2e/product",
    "integration/controller/hibernation",
    "faults",
    "e2e/bare",
    "integration/dataplane",
    "e2e",
    "",
    "unit",
)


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
    items.sort(key=lambda item: ORDER.index(_closest(ORDER, item.path)))
    for item in items:
        group = (
            _closest(SHARING_A_CLUSTER, item.path) or f"{item.path.parent.name}/{item.path.stem}"
        )
        item.add_marker(pytest.mark.xdist_group(group.replace("/", "-")))


@functools.cache
def _closest(folders, path):
    """The deepest of these folders that holds `path`, or "" if none does."""
    return max((each for each in folders if path.is_relative_to(TESTS / each)), key=len, default="")


def pytest_asyncio_loop_factories(config, item):
    return {"uvloop": _loop_that_a_timeout_stops}


def _loop_that_a_timeout_stops():
    """pytest-timeout raises from a signal handler. uvloop only logs that, and the test hangs on."""

    def handle(loop, context):
        loop.default_exception_handler(context)
        if isinstance(context.get("exception"), pytest.fail.Exception):
            loop.stop()

    (loop := uvloop.new_event_loop()).set_exception_handler(handle)
    return loop


@pytest.fixture(autouse=True)
def no_ambient_cluster(monkeypatch):
    """A test that forgets its kubeconfig must fail, not find the developer's cluster."""
    monkeypatch.setenv("KUBECONFIG", os.devnull)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)


@pytest.fixture(autouse=True)
def cheap_handshakes(monkeypatch):
    """A test opens dozens of connections on loopback, and some systems prefer a costly curve."""
    make = kubeconfig._tls_context

    def with_x25519(material):
        (tls := make(material)).set_ecdh_curve("X25519")
        return tls

    monkeypatch.setattr(kubeconfig, "_tls_context", with_x25519)


@pytest.fixture(autouse=True)
def default_logging():
    """A program's `main` points the logs at this test's captured stream, which then closes."""
    yield
    structlog.reset_defaults()


@pytest.fixture
async def sandboxes(env):
    """`env`, with the sandbox controllers running."""
    await env.start_sandbox_controllers()
    return env
