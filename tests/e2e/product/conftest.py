"""These tests share one cluster, as `sandboxctl up --storage --gvisor` leaves it."""

import functools
import os

import pytest

from api import Client
from envtest import Cluster
from envtest.plugin import running
from envtest.programs.kubernetes import kubernetes_program
from sandboxctl.local.product import deploy


@pytest.fixture(scope="package")
def product():
    set_up = functools.partial(deploy, egress=True, storage=True)
    with running(Cluster("real", gvisor=True), set_up) as cluster:
        yield cluster


@pytest.fixture
async def client(product):
    async with Client(product.kubeconfig) as opened:
        yield opened


@pytest.fixture
async def at_home(product, monkeypatch, tmp_path):
    """What `sandboxctl up` tells a person to export."""
    kubectl = await kubernetes_program("kubectl")
    monkeypatch.setenv("KUBECONFIG", str(product.kubeconfig))
    monkeypatch.setenv("PATH", f"{os.environ['PATH']}:{kubectl.parent}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("AGENT_SANDBOX_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
