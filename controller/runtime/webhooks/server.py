"""Serves a manager's webhooks over TLS, and describes them to the API server."""

import asyncio
import base64
import contextlib
import functools
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Collection
from dataclasses import KW_ONLY, dataclass
from pathlib import Path
from typing import Any, TypeAlias

import msgspec
import structlog
from aiohttp import web

from api.client.client import Client
from api.errors import ApiError, NotFound, SetupError
from api.model import Json, encode, to_wire
from api.resource import Key
from controller.process.healthz import serving, tls_from
from controller.process.preflight import retry_startup
from controller.runtime.webhooks.admission import AdmissionWebhook
from controller.runtime.webhooks.conversion import Converter, review_conversion

Webhook: TypeAlias = AdmissionWebhook[Any] | Converter[Any, Any]
"""A `Validator`, a `Defaulter` or a `Converter`."""

ADMISSION_API = "admissionregistration.k8s.io/v1"
CONVERSION_PATH = "/convert"

_AUTHORITY_SECONDS = 3 * 365 * 24 * 3600
_REFRESH_SECONDS = 10
_LARGEST_REVIEW_BYTES = 256 * 1024 * 1024  # a conversion may be of a whole list

_log = structlog.get_logger(component="webhooks")


@dataclass(frozen=True)
class WebhookOptions:
    """Where a manager serves its webhooks, and with which certificate.

    With no `cert_dir` it keeps a certificate authority in the Secret `NAME-webhook-ca`, and puts
    that in the `caBundle` of its webhook configurations and CRDs.
    """

    name: str
    """Of its Service. Its webhook configurations are called `NAME.NAMESPACE`."""
    namespace: str
    """Of that Service and that Secret."""
    _: KW_ONLY
    address: str = ":9443"
    """Where to listen."""
    cert_dir: Path | None = None
    """A folder with tls.crt and tls.key, as from cert-manager. They are read again every 10 s."""

    @property
    def secret(self) -> str:
        return f"{self.name}-webhook-ca"

    @property
    def configuration(self) -> str:
        return f"{self.name}.{self.namespace}"


class Webhooks:
    """A manager's webhooks. Every replica serves them, whether or not it leads."""

    def __init__(self) -> None:
        self.admission: dict[str, AdmissionWebhook[Any]] = {}
        """By a name, which is also its path."""
        self.converters: list[Converter[Any, Any]] = []
        self._context: ssl.SSLContext | None = None

    def __bool__(self) -> bool:
        return bool(self.admission or self.converters)

    @property
    def serving(self) -> bool:
        return self._context is not None

    def add(self, webhook: Webhook) -> None:
        if isinstance(webhook, Converter):
            self.converters.append(webhook)
            return
        stem = f"{'default' if webhook.mutates else 'validate'}-{webhook.kind.info.plural}"
        taken = sum(name.rstrip("-0123456789") == stem for name in self.admission)
        self.admission[f"{stem}-{taken + 1}" if taken else stem] = webhook

    @property
    def converted_crds(self) -> list[str]:
        return sorted({each.stored.info.qualified_name for each in self.converters})

    @property
    def configuration_kinds(self) -> list[str]:
        return sorted({*map(_configuration_kind, self.admission.values())})

    def configurations(
        self, name: str, client_config: Callable[[str], Json], namespaces: Callable[[Any], Json]
    ) -> list[Json]:
        """`client_config` says how to reach a path, and `namespaces` selects those of a kind."""
        found: dict[str, list[Json]] = {kind: [] for kind in self.configuration_kinds}
        for path, webhook in self.admission.items():
            info = webhook.kind.info
            rule = {"apiGroups": [info.group], "apiVersions": [info.version]}
            entry = {
                "name": f"{path}.{name}.sandbox.k8s.io",
                "admissionReviewVersions": ["v1"],
                "sideEffects": "None",
                "failurePolicy": "Ignore" if webhook.fail_open else "Fail",
                "clientConfig": client_config(f"/{path}"),
                "rules": [
                    rule | {"resources": webhook.resources, "operations": [*webhook.operations]}
                ],
                "namespaceSelector": namespaces(webhook.kind),
                "objectSelector": to_wire(webhook.selector or {}),
            }
            found[_configuration_kind(webhook)].append(entry)
        return [
            {
                "apiVersion": ADMISSION_API,
                "kind": kind,
                "metadata": {"name": name},
                "webhooks": all_,
            }
            for kind, all_ in found.items()
        ]

    @contextlib.asynccontextmanager
    async def listening(self, options: WebhookOptions, client: Client) -> AsyncIterator[None]:
        """Handshakes fail until `keep_certificate` has found one."""

        def choose(connection: ssl.SSLObject, *_: object) -> None:
            connection.context = self._context or connection.context

        tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        tls.sni_callback = choose
        routes = [web.post("/{path}", functools.partial(self._handle, client=client))]
        async with serving("webhook", options.address, routes, tls, _LARGEST_REVIEW_BYTES):
            yield

    async def _handle(self, request: web.Request, client: Client) -> web.Response:
        webhook = self.admission.get(request.match_info["path"])
        if webhook is None and request.path != CONVERSION_PATH:
            raise web.HTTPNotFound
        try:
            review = msgspec.json.decode(await request.read())
            if webhook:
                response = await webhook.review(review["request"], client)
            else:
                response = review_conversion(review["request"], self.converters)
            answer = {"apiVersion": review["apiVersion"], "kind": review["kind"]}
        except (msgspec.DecodeError, KeyError, TypeError, AttributeError):
            raise web.HTTPBadRequest(text="expected a review from the API server") from None
        body = encode(answer | {"response": response})
        return web.Response(body=body, content_type="application/json")

    async def keep_certificate(self, options: WebhookOptions, client: Client) -> None:
        """Until cancelled. Raises SetupError if there is none at first."""
        refresh = self._from_files(options) if options.cert_dir else self._own(options, client)
        self._context = await retry_startup(refresh)
        while True:
            await asyncio.sleep(_REFRESH_SECONDS)
            try:
                self._context = await refresh()
            except (ApiError, SetupError) as error:
                _log.warning("could not refresh the webhooks' certificate", error=str(error))

    def _from_files(self, options: WebhookOptions) -> Callable[[], Awaitable[ssl.SSLContext]]:
        async def load() -> ssl.SSLContext:
            return tls_from(Path(options.cert_dir or ""), "--webhook-cert-dir")

        return load

    def _own(
        self, options: WebhookOptions, client: Client
    ) -> Callable[[], Awaitable[ssl.SSLContext]]:
        # Only now, because cryptography is large and most managers have no use for it.
        from controller.process.keyring import Keyring

        keyring = Keyring(client, Key(options.namespace, options.secret), _AUTHORITY_SECONDS)

        async def sync() -> ssl.SSLContext:
            await keyring.sync()
            bundle = base64.b64encode(keyring.bundle.encode()).decode()
            await _publish(
                bundle, options.configuration, self.configuration_kinds, self.converted_crds, client
            )
            return keyring.context_for(f"{options.name}.{options.namespace}.svc")

        return sync


def _configuration_kind(webhook: AdmissionWebhook[Any]) -> str:
    return f"{'Mutating' if webhook.mutates else 'Validating'}WebhookConfiguration"


async def _publish(
    bundle: str, name: str, kinds: Collection[str], crds: Collection[str], client: Client
) -> None:
    paths = [f"/apis/{ADMISSION_API}/{kind.lower()}s/{name}" for kind in kinds]
    paths += [f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{crd}" for crd in crds]
    for path in paths:
        with contextlib.suppress(NotFound):  # it may be applied after the Deployment
            stored = await client.request("GET", path)
            callers = {f"/webhooks/{i}": hook for i, hook in enumerate(stored.get("webhooks", ()))}
            if conversion := stored.get("spec", {}).get("conversion", {}).get("webhook"):
                callers["/spec/conversion/webhook"] = conversion
            patch = [
                {"op": "add", "path": f"{at}/clientConfig/caBundle", "value": bundle}
                for at, caller in callers.items()
                if caller["clientConfig"].get("caBundle") != bundle
            ]
            if patch:
                await client.request(
                    "PATCH", path, patch, content_type="application/json-patch+json"
                )


def conversion_to(client_config: Json) -> Json:
    """For a CRD's `spec.conversion`."""
    webhook = {"conversionReviewVersions": ["v1"], "clientConfig": client_config}
    return {"strategy": "Webhook", "webhook": webhook}
