"""The simulated node in a process of its own, so that it delays no measurement."""

import sys

import uvloop

from api import Client
from controller import Manager
from envtest import SimulatedNode


async def main(kubeconfig: str, namespace: str) -> None:
    async with Client(kubeconfig) as client:
        manager = Manager(kubeconfig, namespace=namespace)
        manager.add(SimulatedNode(client).controller())
        await manager.run()


if __name__ == "__main__":
    uvloop.run(main(*sys.argv[1:]))
