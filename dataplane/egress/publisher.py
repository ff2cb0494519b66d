"""For each policy with egress rules, publishes the gateway's address and authorities in its
namespace, and reports in its status whether its credentials can be served.
"""

import asyncio
import base64
import functools
import ssl
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path, PurePosixPath

import certifi
import structlog
from cryptography import x509
from cryptography.hazmat.primitives.serialization import NoEncryption, pkcs12

from api import (
    AlreadyExists,
    ApiError,
    Client,
    Condition,
    Credential,
    Egress,
    Forbidden,
    Key,
    NamespaceTerminating,
    ObjectMeta,
    Resource,
    SandboxPolicy,
    Service,
    SetupError,
)
from api.sandboxd import JAVA_TRUST_STORE
from api.sandboxes import names
from api.sandboxes.egress import ADDRESS_KEY, BUNDLE_KEY, GATEWAY
from controller import Cache, Context, Controller, Permission, RequeueAfter, Watch
from controller.podsecurity.egress_proxy import OWN_VARIABLES
from controller.podsecurity.sandbox_policy import fingerprint
from controller.process.keyring import Keyring
from dataplane.egress.credentials import GUARD_KINDS, CredentialStore, Unavailable
from dataplane.egress.origins import certificates_in
from dataplane.egress.rules import any_program_may_connect
from dataplane.egress.targets import Target

OURS = {"app": GATEWAY}

_CONDITIONS = ("Gateway", "Credentials")


class PublishedConfigMap(Resource, kind="ConfigMap", group="", version="v1"):
    """Without its data, which is large."""


class Publisher:
    """The gateway's controller. Replicas need no leader, because they all write the same things."""

    def __init__(
        self, client: Client, home: str, keyring: Keyring, credentials: CredentialStore
    ) -> None:
        self._client, self._home, self._keyring, self._store = client, home, keyring, credentials
        self._address = ""
        self.may_report = asyncio.Event()
        """Until the Secrets are listed, this replica would contradict the others."""

    async def refresh(self) -> None:
        """Read our Service and our authorities again, and renew those if it is time."""
        service = await self._client.find(Service, Key(self._home, GATEWAY))
        if service is None or service.spec.cluster_ip in ("", "None") or not service.spec.ports:
            raise SetupError(
                f"there is no service/{GATEWAY} with a cluster IP in namespace {self._home}",
                "Apply `sandboxctl manifests --egress`.",
            )
        # By address, because its sandboxes have no DNS.
        self._address = str(Target(service.spec.cluster_ip, service.spec.ports[0].port))
        await self._keyring.sync()

    async def keep_fresh(self) -> None:
        while True:
            await asyncio.sleep(self._keyring.pause_seconds)
            try:
                await self.refresh()
            except (ApiError, SetupError) as error:
                structlog.get_logger().error("cannot refresh what we publish", error=str(error))

    def controller(self, also_cached: Iterable[type[Resource]]) -> Controller[SandboxPolicy]:
        sources: list[type[Resource]] = [PublishedConfigMap, *GUARD_KINDS]
        watches = [Watch(kind, _policies_near) for kind in sources]
        return Controller(
            SandboxPolicy,
            self._reconcile,
            name="egress",
            watches=[*watches, *map(Watch, also_cached)],
            permissions=[Permission(PublishedConfigMap, "create", "patch")],
            workers=1,
            longest_backoff=60,
        )

    async def _reconcile(self, policy: SandboxPolicy, ctx: Context) -> RequeueAfter | None:
        await self.may_report.wait()
        if (egress := policy.spec.egress) is None:
            others = tuple(c for c in policy.status.conditions if c.type not in _CONDITIONS)
            await ctx.set_status(policy, policy.status.replace(conditions=others))
            return None
        conditions = [await self._publish(policy.namespace, ctx), self._credentials(policy, egress)]
        await ctx.set_status(
            policy, policy.status.with_conditions(conditions, policy.metadata.generation, ctx.now)
        )
        return RequeueAfter(self._keyring.pause_seconds)

    async def _publish(self, namespace: str, ctx: Context) -> Condition:
        key = Key(namespace, GATEWAY)
        current = ctx.cache.get(PublishedConfigMap, key)
        if current and current.annotations.get(names.PUBLISHED) != self._mark():
            await self.refresh()  # another replica may know better
        mark = dict.fromkeys((names.PUBLISHED, names.TRUST_STORE), self._mark())
        if current is None or not mark.items() <= current.annotations.items():
            roots = Path(certifi.where()).read_text(encoding="utf-8")
            bundle = self._keyring.bundle + certificates_in(roots)
            data = {
                "data": {ADDRESS_KEY: self._address, BUNDLE_KEY: bundle},
                "binaryData": {PurePosixPath(JAVA_TRUST_STORE).name: _for_java(bundle)},
            }
            metadata = ObjectMeta(name=GATEWAY, namespace=namespace, labels=OURS, annotations=mark)
            try:
                if current:
                    await ctx.patch(current, {"metadata": {"annotations": mark}, **data})
                else:
                    await ctx.create(PublishedConfigMap(metadata=metadata), data)
            except AlreadyExists:
                if ctx.cache.get(PublishedConfigMap, key):
                    raise
                return Condition.false(
                    "Gateway", "NameTaken", f'ConfigMap "{GATEWAY}" is someone else\'s'
                )
            except NamespaceTerminating:
                raise
            except Forbidden as error:
                return Condition.false("Gateway", "Refused", error.message)
        return Condition.true("Gateway", "Serving", "the egress gateway serves this policy")

    def _mark(self) -> str:
        """Not of the public roots, or two releases would keep undoing each other during a roll."""
        return fingerprint([self._address, self._keyring.bundle])

    def _credentials(self, policy: SandboxPolicy, egress: Egress) -> Condition:
        faults = []
        for credential in egress.credentials:
            try:
                if not (credential.from_claim and self._store.was_guarded(policy)):
                    self._store.value(credential, policy, None)
            except Unavailable as error:
                faults.append(error.detail)
            faults += _misconfigurations(credential, egress)
        try:
            if egress.ca_bundle:
                ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(
                    cadata=certificates_in(egress.ca_bundle)
                )
        except (ssl.SSLError, ValueError):
            faults.append("caBundle is not certificates in PEM")
        if faults:
            return Condition.false("Credentials", "Unavailable", "; ".join(faults))
        return Condition.true("Credentials", "Available", "every Secret that it names can be used")


@functools.lru_cache(maxsize=1)
def _for_java(bundle: str) -> str:
    """As PKCS #12 with no password, in base64."""
    with warnings.catch_warnings(action="ignore"):  # of old roots whose serial number is 0
        certificates = x509.load_pem_x509_certificates(bundle.encode())
    named = [pkcs12.PKCS12Certificate(each, b"%d" % n) for n, each in enumerate(certificates)]
    return base64.b64encode(pkcs12.serialize_java_truststore(named, NoEncryption())).decode()


def _misconfigurations(credential: Credential, egress: Egress) -> Iterator[str]:
    if credential.variable in OWN_VARIABLES:
        yield f"{credential.variable} is a variable of the gateway's own"
    for target in (Target(host, credential.port) for host in credential.hosts if "*" not in host):
        if egress.mode == "enforce" and not any_program_may_connect(egress, target):
            yield f"no rule allows {target}, where {credential.variable} is bound"


def _policies_near(obj: Resource, cache: Cache) -> Iterable[Key]:
    return egress_policies(obj.namespace, cache)


def egress_policies(namespace: str, cache: Cache) -> Iterable[Key]:
    """An empty namespace means all."""
    return (each.key for each in cache.list(SandboxPolicy, namespace or None) if each.spec.egress)
