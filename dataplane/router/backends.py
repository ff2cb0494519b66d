"""Whether a sandbox can be reached, and at which pod. No I/O."""

from collections.abc import Sequence
from typing import NamedTuple

from api import Key, Model, Pod, Resource, Sandbox, SandboxClaim, Status
from api.sandboxes.policy import NETWORK_POLICY_CONFLICT, NETWORK_POLICY_NOT_ENFORCED
from api.sandboxes.sandbox import is_unclaimed
from dataplane.proxy.errors import ProxyError
from dataplane.router.errors import missing

_BROKEN_REASONS = ("PodFailed", "PodSucceeded", "InvalidConfiguration", "MultiplePods")


class _Spec(Model):
    operating_mode: str = "Running"


class RoutedSandbox(
    Resource, kind=Sandbox.info.kind, group=Sandbox.info.group, version=Sandbox.info.version
):
    """A Sandbox without its pod template, which is most of it."""

    spec: _Spec = _Spec()
    status: Status = Status()


class Backend(NamedTuple):
    """The pod that serves a sandbox now."""

    sandbox_uid: str
    claim: str
    pod_uid: str
    address: str
    sandbox: Key | None = None

    def authority(self, port: int) -> str:
        return f"[{self.address}]:{port}" if ":" in self.address else f"{self.address}:{port}"


def backend_of(name: str, sandbox: RoutedSandbox | None, owned: Sequence[Pod]) -> Backend:
    """Readiness is read from the pod, because the Sandbox's status lags it by one write."""
    if sandbox is None or sandbox.deleting or is_unclaimed(sandbox):
        raise missing(name)
    reason = sandbox.status.reason("Ready")
    if reason == "SandboxExpired":
        raise ProxyError(410, "Expired", f"The sandbox has expired: {name}")
    if sandbox.spec.operating_mode == "Suspended":
        raise ProxyError(409, "Suspended", f"The sandbox is suspended: {name}")
    pods = [pod for pod in owned if not pod.deleting]
    if len(pods) == 1 and (address := address_of(pods[0])):
        claim = sandbox.controller_key(SandboxClaim)
        return Backend(sandbox.uid, claim.name if claim else "", pods[0].uid, address, sandbox.key)
    if reason in _BROKEN_REASONS or len(pods) > 1 or any(p.ended or p.trouble for p in pods):
        raise ProxyError(502, "Broken", f"The sandbox's pod has ended or cannot run: {name}")
    if reason in (NETWORK_POLICY_CONFLICT, NETWORK_POLICY_NOT_ENFORCED):
        raise ProxyError(502, "Broken", f"The sandbox's pod may not start ({reason}): {name}")
    raise ProxyError(503, "NotReady", f"The sandbox is not ready yet: {name}")


def address_of(pod: Pod) -> str | None:
    serving = pod.ready and not (pod.deleting or pod.ended)
    return pod.status.pod_ips[0].ip if serving and pod.status.pod_ips else None


def stays_down(sandbox: RoutedSandbox) -> bool:
    """Whether no request may wake it."""
    reason = sandbox.status.reason("Ready")
    finished = reason in _BROKEN_REASONS or reason == "SandboxExpired"
    gone = sandbox.deleting or is_unclaimed(sandbox)
    return finished or gone or sandbox.spec.operating_mode == "Suspended"
