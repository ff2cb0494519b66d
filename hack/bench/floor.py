"""The floor: a bare client that makes only the two writes that no controller can avoid.

It works on twins of the Sandbox and claim kinds, in the same API server. A twin claim takes the
twin Sandbox of its own name, so the floor has nothing to look up or decide.
"""

import asyncio
import dataclasses
import sys

import uvloop

from api import Client, Condition, Sandbox, SandboxClaim, crd_for
from api.clock import utc_now
from api.model import Json
from api.sandboxes import names
from informers import Change, InformerFactory

GROUP = "floor.example.com"
_AT_ONCE = 50  # as many as the controller's default claim workers


class TwinSandbox(Sandbox):
    info = dataclasses.replace(Sandbox.info, group=GROUP)


class TwinClaim(SandboxClaim):
    info = dataclasses.replace(SandboxClaim.info, group=GROUP)


def twin_crds() -> list[Json]:
    crds = [crd_for(Sandbox), crd_for(SandboxClaim)]
    for crd in crds:
        crd["metadata"] = {"name": f"{crd['spec']['names']['plural']}.{GROUP}"}
        crd["spec"]["group"] = GROUP
    return crds


async def _serve(client: Client, claim: TwinClaim, slots: asyncio.Semaphore) -> None:
    owner = {"apiVersion": claim.info.api_version, "kind": claim.info.kind, "name": claim.name}
    labels = {names.CLAIM_UID: claim.uid, names.POOL_HASH: None}
    take = {
        "metadata": {"labels": labels, "ownerReferences": [{**owner, "uid": claim.uid}]},
        "spec": {"podTemplate": {"metadata": {"labels": labels, "annotations": None}}},
    }
    ready = Condition.true("Ready", "DependenciesReady", "Pod is Ready")
    async with slots:
        sandbox = await client.patch(TwinSandbox, claim.key, take)
        status = {
            "conditions": [ready.replace(last_transition_time=utc_now().replace(microsecond=0))],
            "sandbox": {"name": sandbox.name, "podIPs": sandbox.status.pod_ips},
        }
        await client.patch(TwinClaim, claim.key, {"status": status}, subresource="status")


async def main(kubeconfig: str) -> None:
    slots = asyncio.Semaphore(_AT_ONCE)
    async with Client(kubeconfig) as client, asyncio.TaskGroup() as tasks:

        def serve_if_new(change: Change[TwinClaim]) -> None:
            if change.new and not change.old:
                tasks.create_task(_serve(client, change.new, slots))

        claims = InformerFactory(client).informer(TwinClaim)
        claims.subscribe(serve_if_new)
        await claims.run()


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
