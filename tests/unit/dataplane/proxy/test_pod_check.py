import asyncio

import pytest

from api import MalformedObject
from dataplane.proxy.http import ProxyError
from dataplane.proxy.pod_check import LivePodCheck, live_read


class Pods(LivePodCheck):
    """Only the pod `running` exists."""

    reads = 0

    async def check(self, pod="running", max_age=5):
        await self.ensure(pod, max_age, self.read)

    async def read(self, pod):
        self.reads += 1
        await asyncio.sleep(0)
        if pod == "running":
            self.confirm(pod)


@pytest.mark.parametrize("max_age", [0, 5])
async def test_concurrent_callers_share_one_read(max_age):
    pods = Pods()
    await asyncio.gather(*(pods.check(max_age=max_age) for _ in range(10)))
    assert pods.reads == 1


async def test_a_confirmation_serves_until_it_is_too_old_or_forgotten():
    pods = Pods()
    await pods.check()
    await pods.check()
    assert pods.reads == 1
    await pods.check(max_age=0)
    assert pods.reads == 2
    pods.forget("running")
    await pods.check()
    assert pods.reads == 3


async def test_a_pod_that_was_not_found_is_read_again():
    pods = Pods()
    await pods.check("gone")
    await pods.check("gone")
    assert pods.reads == 2


@pytest.mark.parametrize("failure", [TimeoutError, MalformedObject])
async def test_a_failed_read_fails_the_request(failure):
    with pytest.raises(ProxyError, match="cannot check") as raised:
        async with live_read("cannot check"):
            raise failure
    assert (raised.value.status, raised.value.reason) == (503, "Unverified")
