"""Typed calls for any kind. No write replaces a whole object, so unmodelled fields survive."""

import contextlib
import os
import re
from collections.abc import AsyncGenerator, Mapping
from typing import Any, Literal, Self, TypeAlias, TypeVar
from urllib.parse import quote

import msgspec
from aiohttp import ClientWebSocketResponse

from api.client.credentials import Credentials
from api.client.nesting import split_below
from api.client.transport import Hooks, Request, Transport
from api.client.watch import LineSplitter, WatchEvent, parse_event
from api.core import Scale
from api.errors import NotFound, Unavailable
from api.mergepatch import merge
from api.model import Json, encode
from api.resource import Key, KindInfo, R, Resource
from api.selectors import EVERYTHING, Selector

Propagation: TypeAlias = Literal["Background", "Foreground", "Orphan"]
T = TypeVar("T")

_MERGE_PATCH = "application/merge-patch+json"
APPLY_PATCH = "application/apply-patch+yaml"
_NO_HOOKS = Hooks()


class _ListMeta(msgspec.Struct, rename="camel"):
    resource_version: str = ""
    continue_token: str = msgspec.field(name="continue", default="")


class Page(msgspec.Struct):
    """Items stay encoded, so that one malformed object cannot spoil the rest."""

    metadata: _ListMeta
    items: list[msgspec.Raw] | None = None


class _Typed(msgspec.Struct):
    kind: str = ""


class Client:
    """Talks to one cluster. Use it as `async with Client(kubeconfig) as client`."""

    def __init__(
        self,
        kubeconfig: str | os.PathLike[str] | Credentials | None = None,
        *,
        timeout: float = 60.0,
        hooks: Hooks = _NO_HOOKS,
    ) -> None:
        self.credentials = (
            kubeconfig if isinstance(kubeconfig, Credentials) else Credentials(kubeconfig)
        )
        self._transport = Transport(self.credentials, hooks, timeout)

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        await self._transport.close()

    async def get(self, kind: type[R], key: Key) -> R:
        """Read one object. Raises NotFound if there is none."""
        return kind.decode(await self._transport.send(Request("GET", object_path(kind.info, key))))

    async def find(self, kind: type[R], key: Key) -> R | None:
        """Like `get`, but None if there is no such object."""
        try:
            return await self.get(kind, key)
        except NotFound:
            return None

    async def list(
        self, kind: type[R], namespace: str | None = None, selector: Selector = EVERYTHING
    ) -> list[R]:
        """List one namespace, or all of them."""
        pages = self.pages(kind, namespace, selector)
        return [kind.decode(item) async for page in pages for item in page.items or ()]

    async def pages(
        self, kind: type[Resource], namespace: str | None, selector: Selector, size: int = 500
    ) -> AsyncGenerator[Page]:
        """Read one consistent snapshot; a size of 0 reads it in one piece."""
        # No resourceVersion: with "0", a lagging server may respond from the past.
        params = {"limit": str(size), "labelSelector": str(selector)}
        while True:
            request = Request("GET", collection_path(kind.info, namespace), params)
            page = _decode_page(await self._transport.send(request))
            yield page
            if not page.metadata.continue_token:
                return
            params = params | {"continue": page.metadata.continue_token}

    async def watch(
        self,
        kind: type[Resource],
        namespace: str | None,
        selector: Selector,
        *,
        after: str,
        seconds: int,
        name: str = "",
    ) -> AsyncGenerator[WatchEvent]:
        """Yield the changes that follow resourceVersion `after`, for about `seconds`."""
        params = {
            "watch": "true",
            "allowWatchBookmarks": "true",
            "resourceVersion": after,
            "timeoutSeconds": str(seconds),
            "labelSelector": str(selector),
        }
        if name:
            params["fieldSelector"] = "metadata.name=" + re.sub(r"[\\,=]", r"\\\g<0>", name)
        splitter = LineSplitter()
        request = Request("GET", collection_path(kind.info, namespace), params)
        async with contextlib.aclosing(self._transport.stream(request)) as chunks:
            async for chunk in chunks:
                for line in splitter.feed(chunk):
                    yield parse_event(line)

    async def create(
        self,
        obj: R,
        *,
        extra: Mapping[str, Any] | None = None,
        strict: bool = False,
        field_manager: str = "",
    ) -> R:
        """Create `obj`. `extra` is merged in, for fields that its type does not model.

        With `strict`, the API server refuses a field that it does not know.
        """
        if obj.info.namespaced and not obj.namespace:
            raise ValueError(f"{obj.info.kind} {obj.name!r} needs a metadata.namespace")
        body = msgspec.json.encode(merge(obj.manifest(), extra) if extra else obj.manifest())
        path = collection_path(obj.info, obj.namespace)
        params = _managed_by(field_manager) | ({"fieldValidation": "Strict"} if strict else {})
        request = Request("POST", path, params, body)
        return type(obj).decode(await self._transport.send(request))

    async def dry_run(self, obj: Resource, *, extra: Mapping[str, Any] | None = None) -> Json:
        """What `create` would store, once admission has changed it. Nothing is stored."""
        path, body = collection_path(obj.info, obj.namespace), merge(obj.manifest(), extra or {})
        admitted: Json = await self.request("POST", path, body, params={"dryRun": "All"})
        return admitted

    async def patch(
        self,
        kind: type[R],
        key: Key,
        patch: Mapping[str, Any],
        *,
        subresource: str = "",
        if_version: str = "",
        field_manager: str = "",
    ) -> R:
        """Send a JSON merge patch. With `if_version`, a changed object gives `Conflict`."""
        if if_version:
            metadata = {**patch.get("metadata", {}), "resourceVersion": if_version}
            patch = {**patch, "metadata": metadata}
        path = object_path(kind.info, key) + (f"/{subresource}" if subresource else "")
        body = encode(patch)
        request = Request("PATCH", path, _managed_by(field_manager), body, _MERGE_PATCH)
        return kind.decode(await self._transport.send(request))

    async def apply(self, obj: R, *, field_manager: str) -> R:
        """Create or update `obj` by server-side apply, taking over the fields that it sets."""
        return await self.apply_manifest(type(obj), obj.key, obj.manifest(), field_manager)

    async def apply_manifest(self, kind: type[R], key: Key, body: Json, field_manager: str) -> R:
        params = {"fieldManager": field_manager, "force": "true"}
        path = object_path(kind.info, key)
        request = Request("PATCH", path, params, msgspec.json.encode(body), APPLY_PATCH)
        return kind.decode(await self._transport.send(request))

    async def get_scale(self, obj: Resource) -> Scale:
        """Read the `scale` subresource, which any scalable kind has in one shape."""
        request = Request("GET", f"{object_path(obj.info, obj.key)}/scale")
        return Scale.decode(await self._transport.send(request))

    async def scale(self, obj: Resource, replicas: int) -> Scale:
        """Set its replicas, as `kubectl scale` does."""
        path, body = f"{object_path(obj.info, obj.key)}/scale", {"spec": {"replicas": replicas}}
        request = Request("PATCH", path, None, encode(body), _MERGE_PATCH)
        return Scale.decode(await self._transport.send(request))

    async def evict(self, pod: Resource, *, grace_seconds: int | None = None) -> None:
        """Delete this very pod. Raises TooManyRequests while a PodDisruptionBudget forbids it."""
        preconditions = {"uid": pod.uid} if pod.uid else {}
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": pod.name},
            "deleteOptions": {"preconditions": preconditions, "gracePeriodSeconds": grace_seconds},
        }
        path = f"{object_path(pod.info, pod.key)}/eviction"
        await self.request("POST", path, eviction, retry=False)

    async def logs(
        self,
        pod: Resource,
        container: str = "",
        *,
        tail_lines: int | None = None,
        previous: bool = False,
    ) -> str:
        """A container's log. With `previous`, that of its run before the last restart."""
        params = {"container": container, "previous": str(previous).lower()}
        if tail_lines is not None:
            params["tailLines"] = str(tail_lines)
        request = Request("GET", f"{object_path(pod.info, pod.key)}/log", params)
        return (await self._transport.send(request)).decode(errors="replace")

    async def delete(
        self,
        obj: R,
        *,
        if_unchanged: bool = False,
        propagation: Propagation = "Background",
        grace_seconds: int | None = None,
    ) -> R | None:
        """Delete this very object, never a successor. Return it if it is still terminating."""
        preconditions = {"uid": obj.uid} if obj.uid else {}
        if if_unchanged:
            preconditions["resourceVersion"] = obj.metadata.resource_version
        options = {
            "preconditions": preconditions,
            "propagationPolicy": propagation,
            "gracePeriodSeconds": grace_seconds,
        }
        path = object_path(obj.info, obj.key)
        response = await self._transport.send(
            Request("DELETE", path, None, msgspec.json.encode(options))
        )
        if _decode(response, _Typed).kind == "Status":
            return None
        remaining = type(obj).decode(response)
        return remaining if remaining.deleting else None

    async def request(
        self,
        method: str,
        path: str,
        body: object = None,
        *,
        params: Mapping[str, str] | None = None,
        content_type: str = "application/json",
        headers: Mapping[str, str] | None = None,
        raw: bool = False,
        retry: bool = True,
    ) -> Any:
        """Call any endpoint, untyped. The response is decoded as JSON unless `raw`."""
        encoded = None if body is None else encode(body)
        request = Request(method, path, params, encoded, content_type, retry, headers)
        response = await self._transport.send(request)
        return response if raw else _decode(response, object)

    async def websocket(
        self, path: str, params: Mapping[str, str], protocol: str
    ) -> ClientWebSocketResponse:
        return await self._transport.websocket(Request("GET", path, params), protocol)


def group_path(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"


def collection_path(info: KindInfo, namespace: str | None) -> str:
    scope = f"/namespaces/{_segment(namespace)}" if info.namespaced and namespace else ""
    return f"{group_path(info.api_version)}{scope}/{info.plural}"


def object_path(info: KindInfo, key: Key) -> str:
    return f"{collection_path(info, key.namespace)}/{_segment(key.name)}"


def _segment(name: str) -> str:
    # Names come from users' specs. The server decodes %2F, so quoting alone is not enough.
    if name in ("", ".", "..") or "/" in name or "%" in name or len(name) > 253:
        raise NotFound(f"no object can be named {name[:253]!r}", 404)
    return quote(name, safe="")


def _managed_by(field_manager: str) -> dict[str, str]:
    return {"fieldManager": field_manager} if field_manager else {}


def _decode_page(response: bytes) -> Page:
    with contextlib.suppress(Unavailable):
        return _decode(response, Page)
    outline, items = split_below(response, 2)
    return Page(_decode(outline, Page).metadata, items)


def _decode(response: bytes, shape: type[T]) -> T:
    try:
        return msgspec.json.decode(response, type=shape)
    except (msgspec.DecodeError, RecursionError, UnicodeDecodeError) as error:
        raise Unavailable(f"the response is not from a Kubernetes API server: {error}") from None
