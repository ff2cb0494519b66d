"""The floor: a bare client that makes only the two writes that no controller can avoid.

It works on twins of the Sandbox and claim kinds, in the same API server. A twin claim takes the
twin Sandbox of its own name, so the floor has nothing to look up or decide. It calls aiohttp
itself, so that what our client and informers cost counts against the controller.
"""

import asyncio
import dataclasses
import sys

import aiohttp
import msgspec
import uvloop

from api import Sandbox, SandboxClaim, crd_for
from api.client.client import collection_path
from api.client.kubeconfig import load_login
from api.model import Json
from api.sandboxes import names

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


async def _serve(session: aiohttp.ClientSession, claim: Json, slots: asyncio.Semaphore) -> None:
    async def patch(kind: type[Sandbox | SandboxClaim], suffix: str, body: Json) -> bytes:
        path = f"{collection_path(kind.info, metadata['namespace'])}/{name}{suffix}"
        async with session.patch(path, data=msgspec.json.encode(body)) as response:
            return await response.read()

    metadata = claim["metadata"]
    name, uid = metadata["name"], metadata["uid"]
    owner = {"apiVersion": claim["apiVersion"], "kind": claim["kind"], "name": name, "uid": uid}
    labels = {names.CLAIM_UID: uid, names.POOL_HASH: None}
    take = {
        "metadata": {"labels": labels, "ownerReferences": [owner]},
        "spec": {"podTemplate": {"metadata": {"labels": labels, "annotations": None}}},
    }
    ready = {"type": "Ready", "status": "True", "reason": "DependenciesReady", "message": "Ready"}
    async with slots:
        sandbox = msgspec.json.decode(await patch(TwinSandbox, "", take))
        status = {
            "conditions": [{**ready, "lastTransitionTime": metadata["creationTimestamp"]}],
            "sandbox": {"name": name, "podIPs": sandbox["status"]["podIPs"]},
        }
        await patch(TwinClaim, "/status", {"status": status})


async def main(kubeconfig: str) -> None:
    login, slots = load_login(kubeconfig, None), asyncio.Semaphore(_AT_ONCE)
    session = aiohttp.ClientSession(
        login.server,
        connector=aiohttp.TCPConnector(ssl=login.tls, keepalive_timeout=75),
        headers={
            "Authorization": login.authorization or "",
            "Content-Type": "application/merge-patch+json",
            "Accept-Encoding": "identity",
        },
        timeout=aiohttp.ClientTimeout(),
        raise_for_status=True,
    )
    path, watch = collection_path(TwinClaim.info, None), {"watch": "true", "resourceVersion": "0"}
    async with session, asyncio.TaskGroup() as tasks:
        while True:  # the server ends a watch that falls behind in a burst
            async with session.get(path, params=watch, raise_for_status=False) as response:
                if not response.ok:  # as while a new kind's watch cache starts
                    await asyncio.sleep(0.1)
                    continue
                async for line in response.content:
                    event = msgspec.json.decode(line)
                    watch["resourceVersion"] = event["object"]["metadata"]["resourceVersion"]
                    if event["type"] == "ADDED":
                        tasks.create_task(_serve(session, event["object"], slots))


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1]))
