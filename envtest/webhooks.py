"""Have the API server call a manager's webhooks on loopback, for the length of a test."""

import base64
import contextlib
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable
from pathlib import Path
from typing import Any, TypeAlias

from api import ApiError, Client, ConfigMap, ObjectMeta
from api.client.apply import apply, delete_manifest
from api.client.client import group_path
from api.model import Json
from controller import Manager, WebhookOptions
from controller.runtime.webhooks.server import CONVERSION_PATH, conversion_to
from envtest.control_plane import free_ports
from envtest.pki import Authority

Eventually: TypeAlias = Callable[..., Awaitable[Any]]

_PROBE = "sandbox.k8s.io/webhook-probe"
_CRDS = "/apis/apiextensions.k8s.io/v1/customresourcedefinitions"


def loopback_options(namespace: str, scratch: Path) -> WebhookOptions:
    name, [port] = f"test-{secrets.token_hex(4)}", free_ports(1)
    Authority(scratch / name).issue("tls", name, hosts=["127.0.0.1"])
    return WebhookOptions(name, namespace, address=f"127.0.0.1:{port}", cert_dir=scratch / name)


@contextlib.asynccontextmanager
async def registered(
    manager: Manager, options: WebhookOptions, client: Client, eventually: Eventually
) -> AsyncIterator[None]:
    """The webhooks see what the manager does: one namespace, or all."""
    assert options.cert_dir
    bundle = base64.b64encode((options.cert_dir / "ca.crt").read_bytes()).decode()

    def reach(path: str) -> Json:
        return {"url": f"https://{options.address}{path}", "caBundle": bundle}

    scope = {"kubernetes.io/metadata.name": manager.namespace} if manager.namespace else {}
    configurations = manager.webhooks.configurations(
        options.configuration, reach, lambda kind: {"matchLabels": scope}
    )
    async with contextlib.AsyncExitStack() as stack:
        for configuration in configurations:
            probe = _Probe(configuration["kind"], options, client)
            configuration["webhooks"].append(probe.webhook(reach("/none")))
            await apply(client, configuration)
            stack.push_async_callback(eventually, probe.is_admitted, what="the webhooks to go")
            stack.push_async_callback(delete_manifest, client, configuration)
            await eventually(probe.is_admitted, lambda admitted: not admitted, "the webhooks")
        for name in manager.webhooks.converted_crds:
            await _convert_by(conversion_to(reach(CONVERSION_PATH)), name, client, eventually)
            plainly = {"strategy": "None", "webhook": None}
            stack.push_async_callback(_convert_by, plainly, name, client, eventually)
        yield


class _Probe:
    """A configuration takes a moment to count. One more webhook in it, which fails, shows when."""

    def __init__(self, kind: str, options: WebhookOptions, client: Client) -> None:
        self._labels = {_PROBE: f"{options.name}-{kind}"}
        self._client = client

    def webhook(self, client_config: Json) -> Json:
        rule = {"apiGroups": [""], "apiVersions": ["v1"], "resources": ["configmaps"]}
        return {
            "name": "probe.sandbox.k8s.io",
            "admissionReviewVersions": ["v1"],
            "sideEffects": "None",
            "clientConfig": client_config,
            "rules": [rule | {"operations": ["CREATE"]}],
            "objectSelector": {"matchLabels": self._labels},
        }

    async def is_admitted(self) -> bool:
        metadata = ObjectMeta(generate_name="probe-", namespace="default", labels=self._labels)
        try:
            await self._client.dry_run(ConfigMap(metadata=metadata))
        except ApiError as error:
            return "probe.sandbox.k8s.io" not in error.message
        return True


async def _convert_by(conversion: Json, name: str, client: Client, eventually: Eventually) -> None:
    """A category that comes with the change shows, in discovery, when the server has seen it."""
    mark = f"x{secrets.token_hex(4)}"
    patch = {"spec": {"conversion": conversion, "names": {"categories": [mark]}}}
    crd = await client.request(
        "PATCH", f"{_CRDS}/{name}", patch, content_type="application/merge-patch+json"
    )
    path = group_path(f"{crd['spec']['group']}/{crd['spec']['versions'][0]['name']}")
    await eventually(
        lambda: client.request("GET", path, raw=True), lambda got: mark.encode() in got
    )
