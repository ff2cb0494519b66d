"""Whether NetworkPolicy is enforced: one pod keeps calling another while policies come and go."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass

from api import ApiError, Client, NetworkPolicy, ObjectMeta, Pod, SetupError
from api.client.client import object_path
from api.resource import R
from controller import child_of
from sandboxctl.doctor.finding import Finding
from sandboxctl.install.components import USER
from sandboxctl.waiting import wait_for

CHECK = "NetworkPolicy"

_LABEL = "sandbox.k8s.io/canary"
_PORT = 8000
_LONGEST_LIFE_SECONDS = 600
_SETTLING_SECONDS = 15
_POLL_SECONDS = 0.25
_IN_A_ROW = 3
_LISTENER = f"""
import socket
both = socket.has_dualstack_ipv6()
family = socket.AF_INET6 if both else socket.AF_INET
with socket.create_server(("", {_PORT}), family=family, dualstack_ipv6=both) as server:
    while True:
        server.accept()[0].close()
"""
_CALLER = f"""
import socket, sys, time
while True:
    try:
        socket.create_connection((sys.argv[1], {_PORT}), timeout=0.5).close()
        print("open", flush=True)
    except OSError:
        print("closed", flush=True)
    time.sleep(0.1)
"""


@dataclass(frozen=True)
class Canaries:
    client: Client
    namespace: str
    image: str
    start_seconds: float

    async def check(self) -> Finding:
        name = f"doctor-{secrets.token_hex(3)}"
        async with self._running(f"{name}-listener", _LISTENER) as listener:
            address = listener.status.pod_ips[0].ip
            async with self._running(f"{name}-caller", _CALLER, address) as caller:
                return await self._judge(listener, caller)

    async def _judge(self, listener: Pod, caller: Pod) -> Finding:
        ignored = []
        for direction, isolated in (("Ingress", listener), ("Egress", caller)):
            if not await self._comes_to_be("open", caller):
                return Finding(
                    CHECK,
                    "unknown",
                    "the canaries cannot reach each other even with no policy of ours",
                    "Try a namespace that has no NetworkPolicy, with -n.",
                )
            async with self._existing(_denial(direction, isolated)):
                if not await self._comes_to_be("closed", caller):
                    ignored.append(direction.lower())
        if ignored:
            return Finding(
                CHECK,
                "failed",
                f"{' and '.join(ignored)} rules are not enforced, so sandboxes are not isolated",
                "Use a network plugin that enforces them. A policy of yours that allows"
                " everything in this namespace would also explain it.",
            )
        if not await self._comes_to_be("open", caller):  # or the listener may just have died
            return Finding(CHECK, "unknown", "the canaries lost each other", "Try again.")
        return Finding(CHECK, "ok", "enforced: denying ingress, and then egress, cut two pods off")

    async def _comes_to_be(self, state: str, caller: Pod) -> bool:
        path, deadline = (
            f"{object_path(Pod.info, caller.key)}/log",
            time.monotonic() + _SETTLING_SECONDS,
        )
        while time.monotonic() < deadline:
            log = await self.client.request(
                "GET", path, params={"tailLines": str(_IN_A_ROW)}, raw=True
            )
            if log.decode().split() == [state] * _IN_A_ROW:
                return True
            await asyncio.sleep(_POLL_SECONDS)
        return False

    @contextlib.asynccontextmanager
    async def _running(self, name: str, *script: str) -> AsyncIterator[Pod]:
        pod = Pod(metadata=ObjectMeta(name=name, namespace=self.namespace, labels={_LABEL: name}))
        async with self._existing(pod, {"spec": self._spec(*script)}) as created:
            try:
                started = await wait_for(
                    self.client, created, _is_decided, self.start_seconds, "running"
                )
            except SetupError as error:
                raise SetupError(
                    error.cause, "Check that a node has room, or raise --timeout."
                ) from None
            if not started.ready:
                cause = f"a canary cannot run: {started.trouble or started.status.phase}"
                raise SetupError(cause, "Give --image one that has python3 and can be pulled.")
            yield started

    @contextlib.asynccontextmanager
    async def _existing(self, obj: R, extra: dict[str, object] | None = None) -> AsyncIterator[R]:
        try:
            yield await self.client.create(obj, extra=extra)
        finally:  # by name, in case the reply was lost
            with contextlib.suppress(ApiError):
                await self.client.delete(obj, grace_seconds=1)

    def _spec(self, *script: str) -> dict[str, object]:
        amounts = {"cpu": "100m", "memory": "64Mi"}
        container = {
            "name": "canary",
            "image": self.image,
            "command": ["python3", "-c", *script],
            "resources": {"requests": amounts, "limits": amounts},
            "securityContext": {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            },
        }
        return {
            "containers": [container],
            "restartPolicy": "Never",
            "activeDeadlineSeconds": _LONGEST_LIFE_SECONDS,
            "automountServiceAccountToken": False,
            "securityContext": {
                "runAsNonRoot": True,
                "runAsUser": USER,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }


def _is_decided(pod: Pod) -> bool:
    return bool((pod.ready and pod.status.pod_ips) or pod.trouble or pod.ended)


def _denial(direction: str, pod: Pod) -> NetworkPolicy:
    metadata = child_of(pod)
    owner = metadata.owner_references[0].replace(block_owner_deletion=False)  # needs no more rights
    spec = {"podSelector": {"matchLabels": {_LABEL: pod.name}}, "policyTypes": [direction]}
    return NetworkPolicy(metadata=metadata.replace(owner_references=(owner,)), spec=spec)
