"""A caller that waits for a claim is told at once if it cannot start."""

import asyncio

import pytest
from k8s_agent_sandbox import SandboxClient
from k8s_agent_sandbox.exceptions import SandboxClaimFailedError
from kubernetes.config import new_client_from_config

from api import Pod
from api.sandboxes import names
from api.sandboxes.claim import is_bad_image
from tests.support import claim, policy, ready_pool, says, template, under, until_reason
from tests.support.quotas import set_quota

AWAITED = {"annotations": {names.CLIENT_REQUESTED_AT: "2026-01-01T00:00:00Z"}}


async def create_with_the_sdk(env):
    api = new_client_from_config(str(env.cluster.kubeconfig), persist_config=False)
    client = SandboxClient(api_client=api)
    return await asyncio.to_thread(
        client.create_sandbox, "pool", env.namespace, sandbox_ready_timeout=30
    )


@pytest.mark.parametrize("quota", ["{pods: 0}", "{count/sandboxes.agents.x-k8s.io: 0}"])
async def test_the_sdk_learns_that_there_is_no_quota(sandboxes, quota):
    await set_quota(sandboxes, quota)
    await ready_pool(sandboxes, replicas=0)
    with pytest.raises(SandboxClaimFailedError, match="exceeded quota"):
        await create_with_the_sdk(sandboxes)


async def test_the_sdk_learns_of_a_bad_image(sandboxes):
    await ready_pool(sandboxes, replicas=0)
    async with sandboxes.node.hold():
        creating = asyncio.create_task(create_with_the_sdk(sandboxes))
        [pod] = await sandboxes.eventually(lambda: sandboxes.list(Pod))
        await sandboxes.node.stall(pod, "ErrImagePull", "it was not found")
        with pytest.raises(SandboxClaimFailedError, match="ErrImagePull: it was not found"):
            await creating


async def test_only_an_awaited_claim_is_told_so_and_both_are_served_later(sandboxes):
    await ready_pool(sandboxes, replicas=0, tpl=template(meta=under()))
    plain, awaited = [
        await sandboxes.create(each) for each in (claim("plain"), claim(meta=AWAITED))
    ]
    told = await until_reason(sandboxes, awaited, "InvalidConfiguration")
    assert says(told)[2] == 'PolicyNotFound: SandboxPolicy "tight" not found'
    assert says(await sandboxes.get(plain))[1] == "PolicyNotFound"
    await asyncio.sleep(1.5)  # past its last timer, so that only the policy can wake it
    await sandboxes.create(policy())
    for each in (plain, awaited):
        await sandboxes.until(each, lambda c: c.ready)


def test_a_busy_registry_is_no_reason_to_give_up():
    lasting = ("a:1: not found", "pull access denied", "401 Unauthorized", "lookup a: no such host")
    passing = (
        *("pull QPS exceeded", "429 Too Many Requests", "i/o timeout", "unexpected EOF"),
        *("connection reset by peer", 'Back-off pulling image "node:22"'),
    )
    for cause in (*lasting, *passing):
        assert is_bad_image(f"is waiting: ImagePullBackOff: {cause}") == (cause in lasting), cause
