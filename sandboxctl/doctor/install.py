"""Checks of the install: its CRDs, its programs and their RBAC, and the runtimes."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Mapping
from typing import get_args

from api import (
    ApiError,
    Client,
    Forbidden,
    Key,
    Model,
    Opaque,
    Resource,
    SandboxPolicy,
    Service,
    SetupError,
    Unauthorized,
    unpack,
)
from api.model import Json
from api.sandboxes import ALL_KINDS, KINDS, names, snapshot
from api.sandboxes.egress import GATEWAY
from api.sandboxes.policy import SANDBOX_DNS
from api.sandboxes.short_form import Runtime
from controller.cmd.flags import FLAGS
from controller.process.flags import UsageError
from controller.process.preflight import MISSING_CRD_REMEDY, check_kinds
from controller.settings import Settings
from dataplane import ports
from dataplane.dns import main as dns_main
from dataplane.egress import settings as egress_settings
from dataplane.egress.credentials import GUARD, GUARD_KINDS
from dataplane.router import settings as router_settings
from dataplane.router.settings import DEFAULT_AUTHZ_MODE
from sandboxctl.doctor.findings import Checks, Finding
from sandboxctl.install.manifests import (
    CSI_ROLE,
    IMAGE,
    LEASES_ROLE,
    NAME,
    NAMESPACES_ROLE,
    NETWORK_CHECK_ROLE,
    PULL_SECRETS_ROLE,
    RANGES_ROLE,
    SNAPSHOTS_ROLE,
    role_rules,
)
from sandboxctl.install.proxies import DNS_RULES, ROUTER, ROUTER_RULES, SERVICE, egress_rules

_PROGRAMS = {NAME: "Controller", ROUTER: "Router", GATEWAY: "Gateway", SANDBOX_DNS: "DNS"}
_ROUTER_ACCESS = "Router's access"

_FLAGS = {
    ROUTER: router_settings.FLAGS,
    GATEWAY: egress_settings.FLAGS,
    SANDBOX_DNS: dns_main.FLAGS,
}
_REINSTALL = "Apply the output of `sandboxctl manifests`, and restart it."
_MOST_NAMED = 4
_REVIEWS_AT_ONCE = 4
_OPEN = "any pod can run code in every claimed sandbox"
_NO_SUCH_SANDBOX = {"X-Sandbox-ID": "sandboxctl-doctor", "X-Sandbox-Namespace": "kube-public"}


class _DeploymentStatus(Model):
    ready_replicas: int = 0


class Deployment(Resource, group="apps", version="v1"):
    spec: Opaque
    status: _DeploymentStatus = _DeploymentStatus()

    @property
    def pod(self) -> Json:
        pod: Json = unpack(self.spec)["template"]["spec"]
        return pod

    @property
    def flags(self) -> Mapping[str, str]:
        known = _FLAGS.get(self.name, FLAGS)
        try:
            return known.parse(self.pod["containers"][0].get("args", ())).given
        except UsageError as error:
            raise SetupError(f"cannot read the flags of {self.name}: {error}", _REINSTALL) from None


class RuntimeClass(Resource, group="node.k8s.io", version="v1", namespaced=False):
    pass


def install_checks(client: Client, namespace: str) -> Checks:
    checks = {"CRDs": _check_crds(client)}
    for name, title in _PROGRAMS.items():
        checks[title] = _check_program(client, Key(namespace, name))
    checks[_ROUTER_ACCESS] = _check_router_access(client, namespace)
    checks["Snapshots"] = _check_snapshot_guard(client)
    checks["Runtimes"] = _check_runtimes(client, Key(namespace, NAME))
    return checks


async def controller_image(client: Client, *namespaces: str) -> tuple[str, list[str]]:
    """With its pull secrets: of the first controller that we may read, or else this release's."""
    for namespace in namespaces:
        with contextlib.suppress(Forbidden):
            if found := await client.find(Deployment, Key(namespace, NAME)):
                secrets = [each["name"] for each in found.pod.get("imagePullSecrets", ())]
                return found.pod["containers"][0]["image"], secrets
    return IMAGE, []


async def _check_crds(client: Client) -> AsyncIterator[Finding]:
    added = [kind for kind in ALL_KINDS if kind not in KINDS]
    for check, kinds in (("CRDs", KINDS), ("Policy CRDs", added)):
        try:
            await check_kinds(client, kinds, MISSING_CRD_REMEDY)
            yield Finding(check, "ok", ", ".join(kind.info.plural for kind in kinds))
        except SetupError as error:
            yield Finding(check, "failed", error.cause, MISSING_CRD_REMEDY)


async def _check_program(client: Client, key: Key) -> AsyncIterator[Finding]:
    title = _PROGRAMS[key.name]
    if (deployment := await client.find(Deployment, key)) is None:
        yield Finding(
            title,
            "failed" if key.name == NAME else "note",
            f"there is no deployment/{key.name} in namespace {key.namespace}",
            "Install it, or name its namespace with --install-namespace.",
        )
        return
    if ready := deployment.status.ready_replicas:
        yield Finding(title, "ok", f"{ready} ready")
    else:
        remedy = f"See why: kubectl -n {key.namespace} describe pods -l app={key.name}"
        yield Finding(title, "failed", "no replica is ready", remedy)
    if lacking := await _lacking(client, deployment):
        more = f"; and {len(lacking) - _MOST_NAMED} more" if len(lacking) > _MOST_NAMED else ""
        detail = f"it may not {'; '.join(lacking[:_MOST_NAMED])}{more}"
        yield Finding(f"{title}'s RBAC", "failed", detail, _REINSTALL)
    else:
        yield Finding(f"{title}'s RBAC", "ok", "it has every permission that it needs")
    if key.name == GATEWAY:
        yield await _check_guard(client)
        for policy in await client.list(SandboxPolicy, deployment.flags.get("namespace")):
            said = policy.status.condition("Credentials")
            if said and names.TRUSTED_POLICIES in said.message:
                yield Finding("Credentials", "failed", f"in {policy.namespace}, {said.message}")


async def _check_snapshot_guard(client: Client) -> AsyncIterator[Finding]:
    for kind in GUARD_KINDS:
        if await client.find(kind, Key("", snapshot.GUARD)) is None:
            detail = f"there is no {kind.info.kind} {snapshot.GUARD}, so none is served"
            yield Finding("Snapshots", "note", detail, "Apply config/rbac/snapshot-guard.yaml.")
            return
    yield Finding("Snapshots", "ok", f"the admission policy {snapshot.GUARD} is bound")


async def _check_guard(client: Client) -> Finding:
    check = "Gateway's guard"
    for kind in GUARD_KINDS:
        if await client.find(kind, Key("", GUARD)) is None:
            detail = f"there is no {kind.info.kind} {GUARD}, so no credential is served"
            return Finding(check, "failed", detail, "Apply `sandboxctl manifests --egress`.")
    return Finding(check, "ok", f"the admission policy {GUARD} is bound")


async def _check_runtimes(client: Client, controller: Key) -> AsyncIterator[Finding]:
    deployment = await client.find(Deployment, controller)
    renamed = FLAGS["runtime-classes"].checked(
        deployment.flags.get("runtime-classes", "") if deployment else ""
    )
    present = {each.name for each in await client.list(RuntimeClass)}
    for runtime in get_args(Runtime):
        check = f"Runtime {runtime}"
        if not (name := Settings(runtime_classes=renamed).runtime_class(runtime)):
            yield Finding(check, "ok", "needs no RuntimeClass")
        elif name in present:
            yield Finding(check, "ok", f'RuntimeClass "{name}" exists')
        else:
            yield Finding(check, "note", f'there is no RuntimeClass "{name}", so it cannot be used')


def _needs(deployment: Deployment) -> list[tuple[str, Json]]:
    """Each rule, and the namespace that it is needed in."""
    flags = deployment.flags
    scope = flags.get("namespace", "")
    if deployment.name == ROUTER:
        return [(scope, rule) for rule in ROUTER_RULES]
    if deployment.name == SANDBOX_DNS:
        return [(scope, rule) for rule in DNS_RULES]
    if deployment.name == GATEWAY:
        homes = {"watching": scope, "home": deployment.namespace, "guard": ""}
        homes |= {} if scope else {"ranges": ""}
        return [
            (homes[part], rule)
            for part, rules in egress_rules().items()
            if part in homes
            for rule in rules
        ]

    def is_on(flag: str) -> bool:
        return bool(FLAGS[flag].checked(flags.get(flag, FLAGS[flag].default)))

    lease = flags.get("leader-election-namespace") or deployment.namespace
    has_policies = flags.get("policies") != "false"
    where = {
        "": scope,
        "-extensions": scope if is_on("extensions") else None,
        "-policies": scope if has_policies else None,
        SNAPSHOTS_ROLE: scope if has_policies else None,
        CSI_ROLE: "" if has_policies and not scope else None,
        NAMESPACES_ROLE: "" if is_on("dedicated-namespaces") else None,
        PULL_SECRETS_ROLE: deployment.namespace if is_on("dedicated-namespaces") else None,
        RANGES_ROLE: None if scope else "",
        LEASES_ROLE: None if scope else "",
        NETWORK_CHECK_ROLE: None
        if is_on("allow-unenforced-network-policy")
        else deployment.namespace,
        "-leader-election": lease if is_on("leader-elect") else None,
    }
    return [
        (namespace, rule)
        for suffix, rules in role_rules().items()
        if (namespace := where[suffix]) is not None
        for rule in rules
    ]


async def _lacking(client: Client, deployment: Deployment) -> list[str]:
    account = f"{deployment.namespace}:{deployment.pod.get('serviceAccountName', 'default')}"
    groups = ["system:serviceaccounts", f"system:serviceaccounts:{deployment.namespace}"]
    subject = {
        "user": f"system:serviceaccount:{account}",
        "groups": [*groups, "system:authenticated"],
    }
    slots = asyncio.Semaphore(_REVIEWS_AT_ONCE)

    async def denial(namespace: str, group: str, path: str, verb: str, name: str) -> str:
        resource, _, subresource = path.partition("/")
        asked = {"group": group, "resource": resource, "subresource": subresource, "verb": verb}
        spec = {**subject, "resourceAttributes": {**asked, "namespace": namespace, "name": name}}
        async with slots:
            review = await client.request(
                "POST", "/apis/authorization.k8s.io/v1/subjectaccessreviews", {"spec": spec}
            )
        return "" if review["status"]["allowed"] else f"{verb} {path} ({group or 'core'})"

    accesses = {
        (namespace, *rule["apiGroups"], *rule["resources"], verb, name)
        for namespace, rule in _needs(deployment)
        for verb in rule["verbs"]
        for name in rule.get("resourceNames", [""])
    }
    return sorted(filter(None, await asyncio.gather(*(denial(*each) for each in accesses))))


async def _check_router_access(client: Client, namespace: str) -> AsyncIterator[Finding]:
    """Check that the router refuses a call with no token.

    It calls the Service, because another image or a mesh's sidecar opens it whatever its flags.
    """
    if (deployment := await client.find(Deployment, Key(namespace, ROUTER))) is None:
        return
    flags = deployment.flags
    mode = flags.get("authz-mode", DEFAULT_AUTHZ_MODE)
    if flags.get("mtls-mode") == "required":
        yield Finding(_ROUTER_ACCESS, "ok", "it admits only clients with a certificate")
    elif mode == "allow-all":
        remedy = "Apply `sandboxctl manifests` without --router-auth=allow-all."
        yield Finding(_ROUTER_ACCESS, "failed", f"its mode is allow-all: {_OPEN}", remedy)
    else:
        service = await client.get(Service, Key(namespace, SERVICE))
        yield await _call(client, service, "https" if "tls-cert-file" in flags else "http")


async def _call(client: Client, service: Service, scheme: str) -> Finding:
    """The API server's proxy drops our own credentials on the way."""
    target = f"{scheme}:{service.name}:{ports.ROUTER}"
    path = f"/api/v1/namespaces/{service.namespace}/services/{target}/proxy/"
    try:
        await client.request("GET", path, headers=_NO_SUCH_SANDBOX)
    except Unauthorized:
        return Finding(_ROUTER_ACCESS, "ok", "its Service refuses a call with no token")
    except ApiError as error:
        if error.code != 404:  # which only a caller that it has admitted is told
            raise
    remedy = "Run this release's image, with no service mesh's sidecar in its pods."
    return Finding(
        _ROUTER_ACCESS, "failed", f"its Service admits a call with no token: {_OPEN}", remedy
    )
