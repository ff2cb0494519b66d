"""Finds out which sandbox is calling."""

import asyncio
import base64
import contextlib
import hmac
from typing import NamedTuple

from api import (
    Egress,
    Key,
    MalformedObject,
    Pod,
    Resource,
    Sandbox,
    SandboxClaim,
    SandboxPolicy,
    SandboxWarmPool,
    Status,
)
from api.resource import R
from api.sandboxes import names
from api.sandboxes.claim import SandboxClaimStatus
from api.sandboxes.sandbox import tracked_key
from api.supervision import Attestation
from controller import Cache
from controller.podsecurity.sandbox_policy import active_policy
from dataplane.egress.programs import Program, program_of
from dataplane.proxy.connections import RateLimit
from dataplane.proxy.http import ProxyError, too_many_requests, unverified
from dataplane.proxy.pod_check import LivePodCheck, live_read

_ADDRESS_POLLS, _POLL_SECONDS = 20, 0.25
_KEY_POLLS, _KEY_POLL_SECONDS = 100, 0.05
_READS_PER_SECOND = 10


class OwnedSandbox(
    Resource, kind=Sandbox.info.kind, group=Sandbox.info.group, version=Sandbox.info.version
):
    status: Status = Status()


class BoundClaim(
    Resource,
    kind=SandboxClaim.info.kind,
    group=SandboxClaim.info.group,
    version=SandboxClaim.info.version,
):
    status: SandboxClaimStatus = SandboxClaimStatus()


class Login(NamedTuple):
    pod: Key
    uid: str
    address: str
    attestation: Attestation | None = None


class Caller(NamedTuple):
    pod: Pod
    sandbox: OwnedSandbox
    claim: BoundClaim | None
    policy: SandboxPolicy
    egress: Egress
    program: Program = Program()


def login_of(header: bytes, address: str) -> Login:
    scheme, _, encoded = header.partition(b" ")
    with contextlib.suppress(ValueError):
        user, _, uid = base64.b64decode(encoded).decode("ascii").partition(":")
        namespace, _, name = user.partition(".")
        if scheme.lower() == b"basic" and namespace and name and uid:
            return Login(Key(namespace, name), uid, address)
    raise ProxyError(407, "Unauthenticated", "log in to the proxy as $HTTPS_PROXY says")


class Authenticator:
    """Turns a proxy login into the calling sandbox, with its claim and its policy.

    A pod gives its name and UID as the login, and must call from the address that the API server
    shows for it. Another sandbox lacks the address, and the address's next holder lacks the UID.
    """

    def __init__(self, cache: Cache) -> None:
        self._cache = cache
        self._pod_check = LivePodCheck[Login]()
        self._rate_limit = RateLimit(burst_seconds=5)

    async def identify(self, login: Login, max_age: float) -> Caller:
        """Trust the cache only for `max_age` seconds after the API server last agreed with it."""
        with contextlib.suppress(MalformedObject):  # `cached` reports it
            await self._pod_check.ensure(login._replace(attestation=None), max_age, self._confirm)
        caller = self.cached(login)
        if login.attestation and any(rule.programs for rule in caller.egress.rules):
            for _ in range(_KEY_POLLS):  # a new pod runs for a moment before its key is reported
                if caller.program.path:
                    break
                await asyncio.sleep(_KEY_POLL_SECONDS)
                caller = self.cached(login)
        return caller

    def cached(self, login: Login) -> Caller:
        try:
            return self._caller(login)
        except MalformedObject as error:
            raise ProxyError(403, "NoPolicy", f"the gateway cannot read {error}") from None

    def _caller(self, login: Login) -> Caller:
        pod = self._pod(login)
        if pod is None or login.address not in (each.ip for each in pod.status.pod_ips):
            raise _unknown_sandbox()
        key = pod.controller_key(Sandbox)
        sandbox = key and self._cache.get(OwnedSandbox, key)
        if not (sandbox and pod.controlled_by(sandbox) and tracked_key(sandbox) == pod.key):
            raise _unknown_sandbox()
        name = pod.labels.get(names.POLICY, "")
        policy = active_policy(self._cache, Key(pod.namespace, name))
        if policy is None or policy.spec.egress is None:
            raise ProxyError(
                403, "NoPolicy", f'SandboxPolicy "{name}" is missing, or has no egress rules'
            )
        program = program_of(login.attestation, sandbox.status)
        return Caller(pod, sandbox, self._claim_of(sandbox), policy, policy.spec.egress, program)

    def _pod(self, login: Login) -> Pod | None:
        pod = self._cache.get(Pod, login.pod)
        running = (
            pod and not (pod.deleting or pod.ended) and hmac.compare_digest(pod.uid, login.uid)
        )
        return pod if running else None

    def _claim_of(self, sandbox: OwnedSandbox) -> BoundClaim | None:
        """Both must name the other, since anyone can write an owner reference."""
        key = sandbox.controller_key(SandboxClaim)
        claim = key and self._cache.get(BoundClaim, key)
        bound = claim and sandbox.controlled_by(claim) and claim.status.sandbox.name == sandbox.name
        return claim if claim and bound else None

    async def _confirm(self, login: Login) -> None:
        if not self._rate_limit.allows(login.address, _READS_PER_SECOND):
            raise too_many_requests("too many logins from this address")
        for _ in range(_ADDRESS_POLLS):  # a pod runs for a moment before its address is reported
            await self._read(Pod, login.pod)
            if (pod := self._pod(login)) is None:
                raise _unknown_sandbox()
            if pod.status.pod_ips:
                await self._catch_up(pod)
                self._pod_check.confirm(login)
                return
            await asyncio.sleep(_POLL_SECONDS)
        raise unverified("the gateway cannot check the address of this sandbox just now")

    async def _catch_up(self, pod: Pod) -> None:
        """Its claim may have been served a moment ago."""
        if (key := pod.controller_key(Sandbox)) is None:
            return
        sandbox = self._cache.get(OwnedSandbox, key)
        if sandbox is None or sandbox.controller_key(SandboxWarmPool):
            sandbox = await self._read(OwnedSandbox, key)
        claim = sandbox and sandbox.controller_key(SandboxClaim)
        if sandbox and claim and not self._claim_of(sandbox):
            await self._read(BoundClaim, claim)

    async def _read(self, kind: type[R], key: Key) -> R | None:
        informer = self._cache.track(kind)
        if informer.scope.namespace not in (None, key.namespace):
            return None
        async with live_read("the gateway cannot check who is calling just now"):
            return await informer.refresh(key)


def _unknown_sandbox() -> ProxyError:
    return ProxyError(
        403, "UnknownSandbox", "this login is not that of a running sandbox at this address"
    )
