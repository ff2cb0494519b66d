import shutil

import pytest
from k8s_agent_sandbox.commands._process_stubs import process_pb2_grpc

from tests.support.router import RouterHarness
from tests.support.sandboxd import channel_to, running_sandboxd


@pytest.fixture(scope="package")
def _shared_daemon(tmp_path_factory):
    root = tmp_path_factory.mktemp("sandbox") / "root"
    env = {"SANDBOX_COLOUR": "red", "SANDBOX_API_KEY": "hidden"}
    with running_sandboxd(root, "--max-output-bytes=1000", env=env) as daemon:
        yield daemon


@pytest.fixture
def daemon(_shared_daemon):
    """With an empty root."""
    for path in _shared_daemon.root.iterdir():
        shutil.rmtree(path) if path.is_dir() and not path.is_symlink() else path.unlink()
    return _shared_daemon


@pytest.fixture
async def processes(daemon):
    async with channel_to(daemon.grpc) as channel:
        yield process_pb2_grpc.ProcessServiceStub(channel)


@pytest.fixture
async def router(env):
    async with RouterHarness.set_up(env) as harness:
        yield harness
