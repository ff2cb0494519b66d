"""Whether NetworkPolicy is enforced: one pod keeps calling another while policies come and go."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import AsyncIterator, Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from api import ApiError, Client, Model, NetworkPolicy, ObjectMeta, Pod, Resource, SetupError
from api.client.client import object_path
from api.mergepatch import merge
from api.resource import OwnerReference, R
from api.sandboxes.mesh import NO_MESH_ANNOTATIONS, NO_MESH_LABELS
from controller.networkrules.conflicts import opens
from controller.podsecurity.pod_names import ENDING

LABELS = {"app": "sandbox-canary"}

_LABEL = "sandbox.k8s.io/canary"
_CONTAINER = "canary"
_ELSEWHERE = "Try a namespace that has no NetworkPolicy, with -n."
_PORT = 8000
_LONGEST_LIFE_SECONDS = 600
_SETTLING_SECONDS = 15
_POLL_SECONDS = 0.25
_IN_A_ROW = 3
# The Amazon VPC CNI adds these for the other IP version, and applies no policy to them.
_UNFILTERED_INTERFACES = {"v4if0": "ENABLE_V4_EGRESS", "v6if0": "ENABLE_V6_EGRESS"}
_LISTENER = f"""
import socket
both = socket.has_dualstack_ipv6()
family = socket.AF_INET6 if both else socket.AF_INET
with socket.create_server(("", {_PORT}), family=family, dualstack_ipv6=both) as server:
    while True:
        server.accept()[0].close()
"""
_CALLER = f"""
import contextlib, ctypes, itertools, json, os, socket, sys, threading, time
call = dict(lookups=0, landlock=max(0, ctypes.CDLL(None).syscall(444, None, 0, 1)))
servers = (line.split() for line in open("/etc/resolv.conf") if line.startswith("nameserver"))
call["nameServers"] = [words[1] for words in servers]
def look_up(name):
    os.environ["RES_OPTIONS"] = "timeout:1 attempts:1"
    while True:
        with contextlib.suppress(OSError):
            socket.getaddrinfo(name, None)
            call["lookups"] += 1
        time.sleep(0.2)
for name in sys.argv[2:]:
    threading.Thread(target=look_up, args=[name]).start()
for call["number"] in itertools.count():
    call["connected"] = False
    with contextlib.suppress(OSError), socket.create_connection((sys.argv[1], {_PORT}), 0.5):
        call["connected"] = True
    call["interfaces"] = [name for _, name in socket.if_nameindex()]
    print(json.dumps(call), flush=True)
    time.sleep(0.1)
"""


class Result(NamedTuple):
    enforced: bool | None
    """None if the test proved neither."""
    detail: str
    remedy: str = ""


class Call(Model):
    """A line of the caller's log: one attempt to reach the listener, and what else it has seen."""

    number: int
    connected: bool
    lookups: int
    """How many have succeeded so far."""
    interfaces: tuple[str, ...]
    name_servers: tuple[str, ...]
    landlock: int
    """The kernel's version of it, or 0."""


class Pair(NamedTuple):
    listener: Pod
    caller: Pod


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

    @contextlib.asynccontextmanager
    async def started(self, prefix: str, *looked_up: str) -> AsyncIterator[Pair]:
        """Raises SetupError if they cannot start. The caller keeps resolving `looked_up`."""
        name = f"{prefix}-{secrets.token_hex(3)}"
        async with self._running(f"{name}-listener{ENDING}", _LISTENER) as listener:
            script = (_CALLER, listener.status.pod_ips[0].ip, *looked_up)
            async with self._running(f"{name}-caller{ENDING}", *script) as caller:
                yield Pair(listener, caller)

    async def judge(self, pair: Pair) -> Result:
        result, last = await self._judge_denials(*pair), await self.last_call(pair.caller)
        for name in _UNFILTERED_INTERFACES.keys() & (last.interfaces if last else ()):
            setting = f"{_UNFILTERED_INTERFACES[name]}=false on the DaemonSet kube-system/aws-node"
            detail = f"no policy covers pods' interface {name}, which leads out; set {setting}"
            return Result(False, detail, "Then replace the pods that are running.")
        return result

    async def _judge_denials(self, listener: Pod, caller: Pod) -> Result:
        ignored, inconclusive = [], None
        lost = Result(None, "the canaries lost each other", "Try again.")
        for direction, isolated in (("Ingress", listener), ("Egress", caller)):
            if not await self.calls_succeed(caller):
                detail = "the canaries cannot reach each other even with no policy of ours"
                return Result(None, detail, _ELSEWHERE)
            async with self.existing(_denial(direction, isolated)):
                if await self.calls_fail(caller):
                    continue
                if not await self.calls_succeed(caller):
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
        if not await self.calls_succeed(caller):  # or the listener may just have died
            return lost
        return inconclusive or Result(
            True, "enforced: denying ingress, and then egress, cut two pods off"
        )

    async def calls_succeed(self, caller: Pod) -> bool:
        return await self.comes_to_hold(caller, lambda call: call.connected)

    async def calls_fail(self, caller: Pod) -> bool:
        return await self.comes_to_hold(caller, lambda call: not call.connected)

    async def comes_to_hold(self, caller: Pod, holds: Callable[[Call], bool]) -> bool:
        """Of calls that are made from now on: the log of a caller that has died proves nothing."""
        deadline = time.monotonic() + _SETTLING_SECONDS
        earlier = await self._last_calls(caller)
        while time.monotonic() < deadline:
            await asyncio.sleep(_POLL_SECONDS)
            calls = [call for call in await self._last_calls(caller) if call not in earlier]
            if len(calls) == _IN_A_ROW and all(map(holds, calls)):
                return True
        return False

    async def last_call(self, caller: Pod) -> Call | None:
        return next(reversed(await self._last_calls(caller)), None)

    async def _last_calls(self, caller: Pod) -> list[Call]:
        path = f"{object_path(Pod.info, caller.key)}/log"
        params = {"container": _CONTAINER, "tailLines": str(_IN_A_ROW)}
        calls = []
        for line in (await self.client.request("GET", path, params=params, raw=True)).splitlines():
            with contextlib.suppress(msgspec.DecodeError):  # half a line, or a traceback
                calls.append(msgspec.json.decode(line, type=Call))
        return calls

    @contextlib.asynccontextmanager
    async def _running(self, name: str, *script: str) -> AsyncIterator[Pod]:
        metadata = ObjectMeta(
            name=name,
            namespace=self.namespace,
            labels={**LABELS, _LABEL: name, **NO_MESH_LABELS},
            annotations=NO_MESH_ANNOTATIONS,  # a mesh's proxy would accept every call itself
            owner_references=(_owned_by(self.owner),) if self.owner else (),
        )
        spec = merge(self._spec(*script), self.pod_fields)
        async with self.existing(Pod(metadata=metadata), {"spec": spec}) as pod:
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
    async def existing(self, obj: R, extra: dict[str, object] | None = None) -> AsyncIterator[R]:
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
            "securityContext": {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}},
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
