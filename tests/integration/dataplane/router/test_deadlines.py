"""The SDKs report a gRPC deadline as a command that timed out, so a wake must never cause one."""

import asyncio

import pytest
from k8s_agent_sandbox.commands._process_stubs import process_pb2 as pb
from k8s_agent_sandbox.commands._process_stubs import process_pb2_grpc

from tests.integration.dataplane.router.test_waking import waking  # noqa: F401
from tests.support.sandboxd import channel_to, running_sandboxd, shell


@pytest.fixture
async def execute(waking, tmp_path):  # noqa: F811
    """Runs a script in `box`, which is idle, and gives the call's code and details."""
    await waking.start()
    await waking.let_hibernate()
    with running_sandboxd(tmp_path) as daemon:
        async with channel_to(waking.router.port) as channel:

            async def call(script, timeout):
                started = process_pb2_grpc.ProcessServiceStub(channel).Execute(
                    pb.ExecuteRequest(config=shell(script)),
                    metadata=[*waking.router.headers(port=daemon.grpc).items()],
                    timeout=timeout,
                )
                return (await started.code()).name, await started.details()

            yield call


async def test_a_command_that_never_ran_is_an_error(execute, tmp_path):
    assert await execute("touch ran", 3) == ("UNAVAILABLE", "The sandbox is still waking: box")
    assert not (tmp_path / "ran").exists()


async def test_so_is_one_that_the_wake_left_too_little_time(waking, execute, tmp_path):  # noqa: F811
    await waking.suspend_after("1h")
    waiting = [asyncio.create_task(execute(s, 6)) for s in ("touch ran; sleep 60", "true")]
    await waking.until_waiting(2)
    await asyncio.sleep(0.6)  # the wake's length
    await waking.let_start()
    (code, detail), quick = await asyncio.gather(*waiting)
    assert (code, "cut short" in detail, (tmp_path / "ran").exists()) == ("UNAVAILABLE", True, True)
    assert quick[0] == "OK"
    assert (await execute("sleep 60", 1))[0] == "DEADLINE_EXCEEDED"  # it had all of its time
