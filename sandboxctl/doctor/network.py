"""Checks that need pods: NetworkPolicy, DNS under a SandboxPolicy, and the kernel's Landlock."""

import ipaddress
from collections.abc import AsyncIterator

from api import Forbidden, NotServed, ObjectMeta, Pod, SandboxPolicy, SandboxPolicySpec
from api.model import Json
from api.sandboxd import OLDEST_LANDLOCK
from api.sandboxes import names
from api.sandboxes.images import CONTROL_USER, pull_secret_field
from controller.enforcement.canaries import Canaries
from controller.platform import OPENSHIFT_GROUP, api_groups
from sandboxctl.connection import Session
from sandboxctl.doctor.findings import Checks, Finding, Verdict
from sandboxctl.doctor.install import controller_image

_ENFORCEMENT, _DNS, _LANDLOCK = "NetworkPolicy", "Cluster DNS", "Landlock"
_ALWAYS_THERE = "kubernetes.default.svc"
_VERDICTS: dict[bool | None, Verdict] = {True: "ok", False: "failed", None: "unknown"}


def network_checks(session: Session, namespace: str, image: str | None, seconds: float) -> Checks:
    """`namespace` is the install's. By default the canaries run the controller's image."""
    return {_ENFORCEMENT: _check_with_canaries(session, namespace, image, seconds)}


async def _check_with_canaries(
    session: Session, namespace: str, image: str | None, seconds: float
) -> AsyncIterator[Finding]:
    client = session.client
    fields: Json = {}
    if image is None:
        image, secrets = await controller_image(client, namespace)
        fields |= pull_secret_field(secrets)
    elif OPENSHIFT_GROUP not in await api_groups(client):  # that image's user may be root
        fields["securityContext"] = {"runAsUser": CONTROL_USER}
    canaries = Canaries(client, session.namespace, image, seconds, fields)
    async with canaries.started("doctor", _ALWAYS_THERE) as pair:
        result = await canaries.judge(pair)
        yield Finding(_ENFORCEMENT, _VERDICTS[result.enforced], result.detail, result.remedy)
        if call := await canaries.last_call(pair.caller):
            yield landlock_finding(call.landlock, pair.caller.spec.node_name)
        if result.enforced:
            try:
                yield await _check_dns(canaries, pair.caller)
            except (Forbidden, NotServed) as error:
                yield Finding(_DNS, "note", f"it needs a SandboxPolicy to test with: {error}")


def landlock_finding(version: int, node: str) -> Finding:
    if version >= OLDEST_LANDLOCK:
        return Finding(_LANDLOCK, "ok", f"node {node} has version {version}")
    has = f"only version {version}" if version else "none"
    return Finding(
        _LANDLOCK,
        "note",
        f"node {node} has {has}, so sandboxes with filesystem rules cannot start there",
        "They need Linux 6.2 or later, with Landlock enabled.",
    )


async def _check_dns(canaries: Canaries, caller: Pod) -> Finding:
    """Put the caller under a real policy that opens nothing but DNS."""
    metadata = ObjectMeta(name=caller.name, namespace=caller.namespace)
    policy = SandboxPolicy(metadata=metadata, spec=SandboxPolicySpec(dns=True))
    async with canaries.existing(policy):
        label = {"metadata": {"labels": {names.POLICY: policy.name}}}
        await canaries.client.patch(Pod, caller.key, label)
        if not await canaries.calls_fail(caller):
            if not (await canaries.client.get(SandboxPolicy, policy.key)).status.holds("Ready"):
                detail = f"no controller serves SandboxPolicies in namespace {caller.namespace}"
                return Finding(_DNS, "note", detail)
            remedy = f"Have the network plugin heed the label {names.POLICY}."
            return Finding(_DNS, "failed", "a SandboxPolicy did not cut a pod off", remedy)
        closed = await canaries.last_call(caller)
        # One lookup may have begun before the policy took effect.
        if closed and await canaries.comes_to_hold(
            caller, lambda c: c.lookups > closed.lookups + 1
        ):
            return Finding(_DNS, "ok", "a name resolves under a policy with `dns: true`")
    servers = ",".join(
        str(ipaddress.ip_network(s)) for s in (closed.name_servers if closed else ())
    )
    return Finding(
        _DNS,
        "failed",
        f"{_ALWAYS_THERE} does not resolve under a policy with `dns: true`",
        f"If the name server is not a pod, give the controller --cluster-dns-cidrs={servers}."
        " If it is, list its namespace and labels in each policy's allowTo.",
    )
