"""A node that reports on pods without running them. It stands in for scheduler and kubelet."""

import contextlib
import ipaddress
import itertools
from collections.abc import AsyncIterator

from api.client.apply import apply
from api.client.client import Client, object_path
from api.clock import utc_now
from api.core import Pod
from api.errors import Conflict, NotFound
from api.model import Json
from controller import Controller

NODE_NAME = "simulated"

# Reserved for benchmarks, so never a real host's. Nothing listens on them.
_ADDRESSES = ipaddress.ip_network("198.18.0.0/15")


async def register_node(client: Client) -> None:
    """Without a Node object, kube-controller-manager would delete the pods bound to it."""
    await apply(client, {"apiVersion": "v1", "kind": "Node", "metadata": {"name": NODE_NAME}})


class SimulatedNode:
    """Makes each pod Ready at once and removes deleted ones, unless a test steps in."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self._addresses = itertools.cycle(_ADDRESSES.hosts())
        self._holding = False
        self._holding_deletions = False
        self._scripted: set[str] = set()
        self._waiting: dict[str, Pod] = {}

    def controller(self) -> Controller[Pod]:
        return Controller(
            Pod, lambda pod, _: self._advance(pod), name="simulated-node", include_deleting=True
        )

    @contextlib.asynccontextmanager
    async def hold(self, *, deletions: bool = False) -> AsyncIterator[None]:
        """Leave new pods Pending and, with `deletions`, deleted ones terminating, until exit."""
        self._holding, self._holding_deletions = True, deletions
        try:
            yield
        finally:
            self._holding = self._holding_deletions = False
        while self._waiting:
            await self._advance_latest(self._waiting.popitem()[1])

    async def make_ready(self, pod: Pod, *, node: str = NODE_NAME, address: str = "") -> Pod:
        """With an `address` on loopback, a server of the test's can stand in for the pod."""
        return await self._script(pod, self._running(pod, ready=True, address=address), node)

    async def make_unready(self, pod: Pod) -> Pod:
        """Running, with an address, but failing its readiness probe."""
        return await self._script(pod, self._running(pod, ready=False))

    async def fail(self, pod: Pod, *, exit_code: int = 1) -> Pod:
        state = {"terminated": {"exitCode": exit_code, "reason": "Error"}}
        return await self._stop(pod, "Failed", state)

    async def succeed(self, pod: Pod) -> Pod:
        state = {"terminated": {"exitCode": 0, "reason": "Completed"}}
        return await self._stop(pod, "Succeeded", state)

    async def stall(self, pod: Pod, reason: str, message: str = "") -> Pod:
        """Keep its containers waiting, for a reason such as ImagePullBackOff."""
        state = {"waiting": {"reason": reason, "message": message}}
        return await self._stop(pod, "Pending", state)

    async def refuse(self, pod: Pod, message: str = "0/1 nodes are available") -> Pod:
        """Mark a held pod Unschedulable."""
        self._scripted.add(pod.uid)
        condition = _condition("PodScheduled", False) | {
            "reason": "Unschedulable",
            "message": message,
        }
        return await self._report(pod, {"conditions": [condition]})

    async def _advance_latest(self, pod: Pod) -> None:
        while latest := await self._client.find(Pod, pod.key):
            with contextlib.suppress(Conflict):
                await self._advance(latest)
                break

    async def _advance(self, pod: Pod) -> None:
        if self._holding_deletions if pod.deleting else self._holding:
            self._waiting[pod.uid] = pod
        elif pod.deleting:
            self._scripted.discard(pod.uid)
            with contextlib.suppress(NotFound):
                await self._client.delete(pod, grace_seconds=0)
        elif pod.uid in self._scripted or pod.spec.scheduling_gates:
            return
        elif not pod.spec.node_name:
            await self._bind(pod, NODE_NAME)  # the change that this makes brings us back
        elif pod.status.phase == "Pending":
            await self._report(pod, self._running(pod, True), pod.metadata.resource_version)

    async def _script(self, pod: Pod, status: Json, node: str = NODE_NAME) -> Pod:
        self._scripted.add(pod.uid)
        if not pod.spec.node_name:
            with contextlib.suppress(Conflict):  # bound since it was read
                await self._bind(pod, node)
        return await self._report(pod, status)

    async def _bind(self, pod: Pod, node: str) -> None:
        binding = {"metadata": {"name": pod.name, "uid": pod.uid}, "target": {"name": node}}
        await self._client.request("POST", f"{object_path(Pod.info, pod.key)}/binding", binding)

    async def _report(self, pod: Pod, status: Json, if_version: str = "") -> Pod:
        patch = {"status": status}
        return await self._client.patch(
            Pod, pod.key, patch, subresource="status", if_version=if_version
        )

    def _running(self, pod: Pod, ready: bool, address: str = "") -> Json:
        if not address:
            address = pod.status.pod_ips[0].ip if pod.status.pod_ips else str(next(self._addresses))
        return {
            "phase": "Running",
            "podIP": address,
            "podIPs": [{"ip": address}],
            "conditions": [_condition("PodScheduled", True), _condition("Ready", ready)],
            "containerStatuses": None,
        }

    async def _stop(self, pod: Pod, phase: str, state: Json) -> Pod:
        stored = await self._client.request("GET", object_path(Pod.info, pod.key))
        unready = {"ready": False, "restartCount": 0, "imageID": "", "state": state}
        status = {
            "phase": phase,
            "conditions": [_condition("PodScheduled", True), _condition("Ready", False)],
            "containerStatuses": [
                {"name": container["name"], "image": container["image"], **unready}
                for container in stored["spec"]["containers"]
            ],
        }
        return await self._script(pod, status)


def _condition(type_: str, holds: bool) -> Json:
    return {"type": type_, "status": str(holds), "lastTransitionTime": utc_now()}
