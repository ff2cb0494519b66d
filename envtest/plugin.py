"""Pytest fixtures. Installing the package registers them; nothing starts until one is used.

Until then it loads none of our other packages either, since a project that does not use us may
have an `api` or a `controller` of its own.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

import pytest

import envtest

if TYPE_CHECKING:
    from envtest import Cluster, Env
    from envtest.cluster import Definition

try:
    from pytest_asyncio import fixture as _asyncio_fixture

    _async_fixture: Callable[..., Any] = _asyncio_fixture
except ImportError:  # another async plugin, such as anyio's, may run them
    _async_fixture = pytest.fixture


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addini(
        "envtest_controller_manager",
        "Run kube-controller-manager, for garbage collection and namespace deletion",
        type="bool",
        default=False,
    )


@pytest.fixture(scope="session")
def envtest_crds() -> list[Definition]:
    """The kinds to install at start. Override it in conftest.py to add your own."""
    from api.sandboxes import ALL_KINDS

    return list(ALL_KINDS)


@pytest.fixture(scope="session")
def cluster(envtest_crds: list[Definition], pytestconfig: pytest.Config) -> Iterator[Cluster]:
    """A real API server on loopback, for the whole session."""
    with_manager = pytestconfig.getini("envtest_controller_manager")
    with running(envtest.Cluster(crds=envtest_crds, controller_manager=with_manager)) as started:
        yield started


@pytest.fixture(scope="session")
def real_cluster(envtest_crds: list[Definition]) -> Iterator[Cluster]:
    """A cluster that runs pods. Where it cannot, its tests are skipped; under CI, they fail."""
    with running(envtest.Cluster("real", crds=envtest_crds)) as started:
        yield started


@_async_fixture
async def env(cluster: Cluster) -> AsyncIterator[Env]:
    """A fresh namespace, with a simulated node."""
    async with envtest.Env(cluster) as fresh:
        yield fresh


@_async_fixture
async def real_env(real_cluster: Cluster) -> AsyncIterator[Env]:
    """A fresh namespace on the real node."""
    async with envtest.Env(real_cluster) as fresh:
        yield fresh


@contextlib.contextmanager
def running(
    cluster: Cluster, set_up: Callable[[Cluster], Coroutine[Any, Any, object]] | None = None
) -> Iterator[Cluster]:
    """For a fixture that outlasts each test's event loop. It skips as `real_cluster` does."""
    # A started cluster is only processes and files, so each test's own loop can use it.
    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        try:
            runner.run(cluster.__aenter__())
        except envtest.NodeUnavailable as error:
            skip_unless_in_ci(error.cause)
        try:
            if set_up:
                runner.run(set_up(cluster))
            yield cluster
        finally:
            runner.run(cluster.__aexit__())


def skip_unless_in_ci(cause: str) -> NoReturn:
    if os.environ.get("CI", "").lower() not in ("", "0", "false"):
        pytest.fail(cause)
    pytest.skip(cause)
