"""The simulated node in a process of its own, so that it delays no measurement."""

import dataclasses
import sys
import time

import uvloop

from api import Client, Pod
from controller import Context, Controller, Manager, RequeueAfter
from envtest import SimulatedNode


def _starting_in(seconds: float, node: Controller[Pod]) -> Controller[Pod]:
    async def reconcile(pod: Pod, ctx: Context) -> RequeueAfter | None:
        left = ctx.state(pod, time.monotonic) + seconds - time.monotonic()
        if left > 0 and pod.spec.node_name and not pod.deleting:
            return RequeueAfter(left)
        return await node.reconcile(pod, ctx)

    return dataclasses.replace(node, reconcile=reconcile)


async def main(kubeconfig: str, namespace: str, start_seconds: str) -> None:
    async with Client(kubeconfig) as client:
        manager = Manager(kubeconfig, namespace=namespace)
        manager.add(_starting_in(float(start_seconds), SimulatedNode(client).controller()))
        await manager.run()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
