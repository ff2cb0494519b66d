"""Real packets, under a firewall that groups pods by name as AWS's network policy agent does."""

import asyncio

import pytest

from api import Peer
from api.sandboxes.sandbox import tracked_key
from controller import Settings
from controller.platform import Platform
from envtest.node.enforcer import PLUGIN_ANNOTATION
from tests.e2e.product.test_isolation import comes_to_reach, host, reached_from
from tests.support import (
    claim,
    pod_template,
    policy,
    ready,
    ready_pool,
    sandbox,
    sandbox_of,
    template,
    under,
)
from tests.support.platforms import node_annotated


@pytest.mark.parametrize("knows", [pytest.param(False, marks=pytest.mark.slow), True])
async def test_one_sandboxs_policy_opens_no_other(real_env, knows):
    """A controller that does not know of the plugin shows that the stand-in has its fault."""
    env, platform = real_env, Platform(shares_rules_by_name=knows)
    await env.start_sandbox_controllers(Settings(policies=True, platform=platform))
    pod = pod_template(securityContext={"runAsUser": 1000}, terminationGracePeriodSeconds=0)
    async with node_annotated(env.cluster, {PLUGIN_ANNOTATION: "aws"}):
        server = f"{await host(env, 'server')}:8000"
        await env.create(policy("offline"))
        await env.create(policy("online", allow_to=(Peer(namespace=env.namespace),)))
        await ready_pool(env, 2, template(meta=under("offline", "online"), pod_template=pod))
        boxes = await asyncio.gather(
            ready(env, sandbox("agent-1", under("online"), pod_template=pod)),
            ready(env, sandbox("agent-2", under("offline"), pod_template=pod)),
        )
        claims = [await ready(env, claim(name, meta=under(name))) for name in ("online", "offline")]
        boxes += [await sandbox_of(env, each) for each in claims]
        pods = [tracked_key(box).name for box in boxes]
        for online, offline in (pods[:2], pods[2:]):
            await comes_to_reach(env, online, [server], [])
            assert await reached_from(env, offline, server) == (set() if knows else {server})
