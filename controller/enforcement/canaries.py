"""Whether NetworkPolicy is enforced: one pod keeps calling another while policies come and go."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from api import ApiError, Client, NetworkPolicy, ObjectMeta, Pod, Resource, SetupError
from api.client.client import object_path
from api.mergepatch import merge
from api.resource import OwnerReference, R
from controller.networkrules.conflicts import opens

LABELS = {"app": "sandbox-canary"}

_LABEL = "sandbox.k8s.io/canary"
_USER = 65532
_CONTAINER = "canary"
# A mesh's proxy would accept every call itself.
_NO_MESH = {"sidecar.istio.io/inject": "false", "istio.io/dataplane-mode": "none"}
_ELSEWHERE = "Try a namespace that has no NetworkPolicy, with -n."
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
import itertools, socket, sys, time
for attempt in itertools.count():
    try:
        socket.create_connection((sys.argv[1], {_PORT}), timeout=0.5).close()
        print(attempt, "open", flush=True)
    except OSError:
        print(attempt, "closed", flush=True)
    time.sleep(0.1)
"""


class Result(NamedTuple):
    enforced: bool | None
    """None if the test proved neither."""
    detail: str
    remedy: str = ""


@dataclass(frozen=True)
class Canaries:
    """Two throwaway pods, which show whether the cluster's network obeys NetworkPolicy."""

    client: Client
    namespace: str
    image: str
    start_seconds: float
    pod_fields: Mapping[str, object] = field(default_factory=dict)
    """For both pods' specs, such as pull secrets."""
    owner: Resource | None = None
    """They go with it, if nothing else has removed them."""

    async def run(self, prefix: str) -> Result:
        """Raises SetupError if they cannot start, and ApiError."""
        name = f"{prefix}-{secrets.token_hex(3)}"
        # The names differ before the last dash: some plugins give such pods one set of rules.
        async with self._running(f"{name}-listener-0", _LISTENER) as listener:
            address = listener.status.pod_ips[0].ip
            async with self._running(f"{name}-caller-0", _CALLER, address) as caller:
                return await self._judge(listener, caller)

    async def _judge(self, listener: Pod, caller: Pod) -> Result:
        ignored, inconclusive = [], None
        lost = Result(None, "the canaries lost each other", "Try again.")
        for direction, isolated in (("Ingress", listener), ("Egress", caller)):
            if not await self._comes_to_be("open", caller):
                detail = "the canaries cannot reach each other even with no policy of ours"
                return Result(None, detail, _ELSEWHERE)
            async with self._existing(_denial(direction, isolated)):
                if await self._comes_to_be("closed", caller):
                    continue
                if not await self._comes_to_be("open", caller):
                    return lost
            others = await self.client.list(NetworkPolicy, self.namespace)
            if other := next((p for p in others if opens(p, isolated.labels, direction)), None):
                inconclusive = Result(
                    None, f'NetworkPolicy "{other.name}" opens the canaries', _ELSEWHERE
                )
            else:
                ignored.append(direction.lower())
        if ignored:
            detail = (
                f"{' and '.join(ignored)} rules are not enforced, so sandboxes are not isolated"
            )
            return Result(False, detail, "Use a network plugin that enforces them.")
        if not await self._comes_to_be("open", caller):  # or the listener may just have died
            return lost
        return inconclusive or Result(
            True, "enforced: denying ingress, and then egress, cut two pods off"
        )

    async def _comes_to_be(self, state: str, caller: Pod) -> bool:
        """By calls that are made from now on: the log of a caller that has died proves nothing."""
        deadline = time.monotonic() + _SETTLING_SECONDS
        earlier = await self._last_calls(caller)
        while time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            calls = await self._last_calls(caller) - earlier
            if [call.rpartition(" ")[2] for call in calls] == [state] * _IN_A_ROW:
                return True
        return False

    async def _last_calls(self, caller: Pod) -> set[str]:
        path = f"{object_path(Pod.info, caller.key)}/log"
        params = {"container": _CONTAINER, "tailLines": str(_IN_A_ROW)}
        log = await self.client.request("GET", path, params=params, raw=True)
        return set(log.decode(errors="replace").splitlines())

    @contextlib.asynccontextmanager
    async def _running(self, name: str, *script: str) -> AsyncIterator[Pod]:
        metadata = ObjectMeta(
            name=name,
            namespace=self.namespace,
            labels={**LABELS, _LABEL: name, **_NO_MESH},
            annotations={"linkerd.io/inject": "disabled"},
            owner_references=(_owned_by(self.owner),) if self.owner else (),
        )
        spec = merge(self._spec(*script), self.pod_fields)
        async with self._existing(Pod(metadata=metadata), {"spec": spec}) as pod:
            deadline = time.monotonic() + self.start_seconds
            while not _is_decided(pod):
                if time.monotonic() > deadline:
                    raise SetupError(
                        f"Pod {name} was not running after {self.start_seconds:g} s",
                        "Check that a node has room, or raise --timeout.",
                    )
                await asyncio.sleep(_POLL_SECONDS)
                pod = await self.client.get(Pod, pod.key)
            if not pod.ready:
                cause = f"a canary cannot run: {pod.trouble or pod.status.phase}"
                raise SetupError(cause, "Give --image one that has python3 and can be pulled.")
            yield pod

    @contextlib.asynccontextmanager
    async def _existing(self, obj: R, extra: dict[str, object] | None = None) -> AsyncIterator[R]:
        try:
            yield await self.client.create(obj, extra=extra)
        finally:  # by name, in case the response was lost
            with contextlib.suppress(ApiError):
                await self.client.delete(obj, grace_seconds=1)

    def _spec(self, *script: str) -> dict[str, object]:
        amounts = {"cpu": "100m", "memory": "64Mi"}
        container = {
            "name": _CONTAINER,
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
                "runAsUser": _USER,
                "seccompProfile": {"type": "RuntimeDefault"},
            },
        }


def _is_decided(pod: Pod) -> bool:
    return bool((pod.ready and pod.status.pod_ips) or pod.trouble or pod.ended)


def _owned_by(owner: Resource) -> OwnerReference:
    return OwnerReference(
        api_version=owner.info.api_version, kind=owner.info.kind, name=owner.name, uid=owner.uid
    )


def _denial(direction: str, pod: Pod) -> NetworkPolicy:
    metadata = ObjectMeta(
        name=pod.name, namespace=pod.namespace, owner_references=(_owned_by(pod),)
    )
    spec = {"podSelector": {"matchLabels": {_LABEL: pod.name}}, "policyTypes": [direction]}
    return NetworkPolicy(metadata=metadata, spec=spec)
