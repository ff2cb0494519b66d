"""The official SDK, unchanged."""

import asyncio

import pytest
from k8s_agent_sandbox import SandboxClient
from k8s_agent_sandbox.exceptions import SandboxWarmPoolNotFoundError
from kubernetes import config

from api import Pod, Sandbox, SandboxClaim
from tests.support import ready_pool


@pytest.fixture
def sdk(env):
    with config.new_client_from_config(str(env.cluster.kubeconfig), persist_config=False) as api:
        yield SandboxClient(api_client=api)


async def test_it_claims_and_terminates_a_warm_sandbox(sandboxes, sdk):
    env = sandboxes
    [member] = await env.owned_by(await ready_pool(env), Sandbox)
    labels = {"sandbox.users.io/agent": "a"}
    handle = await asyncio.to_thread(
        sdk.create_sandbox, "pool", env.namespace, 30, shutdown_after_seconds=600, pod_labels=labels
    )
    assert handle.sandbox_id == member.name
    assert await asyncio.to_thread(handle.get_pod_name) == member.name
    assert await asyncio.to_thread(handle.get_pod_ip) == member.status.pod_ips[0]
    assert (
        await asyncio.to_thread(handle.get_sandbox_name_hash)
        in member.status.selector.split(",")[0]
    )
    pod = await env.until(
        await env.find(Pod, member.name), lambda p: labels.items() <= p.labels.items()
    )

    await asyncio.to_thread(handle.terminate)
    await env.until_gone(pod)
    assert await env.list(SandboxClaim) == []


async def test_it_fails_fast_on_a_missing_pool(sandboxes, sdk):
    with pytest.raises(SandboxWarmPoolNotFoundError):
        await asyncio.to_thread(sdk.create_sandbox, "absent", sandboxes.namespace, 30)
