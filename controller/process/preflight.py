"""Check the cluster before starting, so that a set-up mistake is one line and not a retry loop."""

import asyncio
import contextlib
import itertools
import random
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar
from urllib.parse import urlsplit

import structlog

from api.client.apply import discover
from api.client.client import Client
from api.core import Lease
from api.errors import (
    ApiError,
    Forbidden,
    NotFound,
    SetupError,
    TooManyRequests,
    Unauthorized,
    Unavailable,
)
from api.rbac import Access, Permission, accesses
from api.resource import ObjectMeta, Resource
from workqueue import Backoff

T = TypeVar("T")

MISSING_CRD_REMEDY = "Install them: sandboxctl manifests --crds | kubectl apply --server-side -f -"

_TIMEOUT_SECONDS = 10
_RETRY_BACKOFF = Backoff(first=0.5, longest=15)
_MAX_NAMED = 4
_CHECKS_AT_ONCE = 4  # each needs a connection, whose handshake costs more than many checks
_EVERYTHING = Access(group="*", plural="*", subresource="", verb="*", namespaced=False)


class ServerBusy(SetupError):
    """The API server is there, but is overloaded or failing. No setting of ours is wrong."""

    def __init__(self, error: ApiError) -> None:
        super().__init__(f"the API server is overloaded or failing: {error}", "Try again.")


async def retry_startup(step: Callable[[], Awaitable[T]]) -> T:
    """Run `step` again, for as long as the API server responds with 429 or a 5xx.

    Any other error of the API server becomes a SetupError. Cancel it to give up.
    """
    failures = itertools.count()
    while True:
        try:
            with starting_up():
                return await step()
        except ServerBusy as error:
            structlog.get_logger().warning("cannot start yet; retrying", error=error.cause)
        await asyncio.sleep(_RETRY_BACKOFF.delay(next(failures)) * random.uniform(1.0, 1.5))


@contextlib.contextmanager
def starting_up() -> Iterator[None]:
    """Turn an error of the API server in the block into a SetupError, which is one line."""
    try:
        yield
    except (TooManyRequests, Unavailable) as error:
        raise ServerBusy(error) from None
    except ApiError as error:
        raise SetupError(f"the cluster failed a start-up check: {error}", "Try again.") from None


async def check_connection(client: Client) -> None:
    login = await client.credentials.current()
    server = login.server
    throttled: ApiError | None = None
    try:
        async with asyncio.timeout(_TIMEOUT_SECONDS):
            try:
                await client.request("GET", "/api", retry=False)
            except TooManyRequests as error:
                throttled = error  # waiting as it says may use up the time, but it did respond
                await client.request("GET", "/api")
    except (Forbidden, Unauthorized) as error:
        raise SetupError(
            f"the cluster at {server} refused our credentials: {error}",
            "Log in again, or use a kubeconfig that works with `kubectl auth whoami`.",
        ) from None
    except (ApiError, TimeoutError) as error:
        failing = error if isinstance(error, Unavailable) and error.code else None
        if busy := throttled or failing:
            raise ServerBusy(busy) from None
        cause = str(error) or f"no response in {_TIMEOUT_SECONDS} s"
        remedy = "Check that it is running, and that the kubeconfig is the one for it."
        if login.proxy:
            proxy = urlsplit(login.proxy).netloc.rpartition("@")[2]
            remedy = f"Check the proxy {proxy}, from proxy-url or HTTPS_PROXY, and NO_PROXY."
        raise SetupError(f"cannot reach the cluster at {server}: {cause}", remedy) from None


async def check_kinds(client: Client, kinds: Iterable[type[Resource]], remedy: str) -> None:
    wanted = {(kind.info.api_version, kind.info.plural) for kind in kinds}
    served = {
        (api_version, info.plural)
        for api_version in {api_version for api_version, _ in wanted}
        for info in await discover(client, api_version)
    }
    if missing := sorted(wanted - served):
        names = ", ".join(f"{plural} ({api_version})" for api_version, plural in missing)
        raise SetupError(f"the cluster has no CRD for {names}", remedy)


async def check_permissions(
    client: Client, permissions: Iterable[Permission], namespace: str | None
) -> None:
    if await _allowed(client, _EVERYTHING, None):  # one question in place of dozens
        return
    needed, slots = accesses(permissions), asyncio.Semaphore(_CHECKS_AT_ONCE)

    async def check(access: Access) -> bool:
        async with slots:
            return await _allowed(client, access, namespace)

    verdicts = await asyncio.gather(*map(check, needed))
    refused: dict[str, list[str]] = {}
    for access, allowed in zip(needed, verdicts, strict=True):
        if not allowed:
            what = f"{access.resource} ({access.group})" if access.group else access.resource
            refused.setdefault(f"{what} {access.name}".rstrip(), []).append(access.verb)
    if refused:
        named = [f"{', '.join(verbs)} {what}" for what, verbs in refused.items()]
        more = f"; and {len(named) - _MAX_NAMED} more" if len(named) > _MAX_NAMED else ""
        where = f"in namespace {namespace}" if namespace else "in all namespaces"
        raise SetupError(
            f"missing permission {where} to {'; '.join(named[:_MAX_NAMED])}{more}",
            f"Grant it to this account with a {'Role' if namespace else 'ClusterRole'}.",
        )


async def why_unavailable(
    client: Client,
    kinds: Iterable[type[Resource]],
    permissions: Iterable[Permission],
    namespace: str | None,
) -> str:
    """Which CRD or permission an optional feature lacks. Empty if it lacks none."""
    with starting_up():
        try:
            await check_kinds(client, kinds, MISSING_CRD_REMEDY)
            await check_permissions(client, permissions, namespace)
        except SetupError as error:
            return error.cause
    return ""


async def check_lease_namespace(client: Client, namespace: str) -> None:
    """By a dry run, because we may not be allowed to read namespaces."""
    try:
        await client.dry_run(
            Lease(metadata=ObjectMeta(generate_name="check-", namespace=namespace))
        )
    except NotFound:
        raise SetupError(
            f"the namespace {namespace!r} for the leader's Lease does not exist",
            "Create it, or elect in another.",
        ) from None


async def _allowed(client: Client, access: Access, namespace: str | None) -> bool:
    attributes = {
        "group": access.group,
        "resource": access.plural,
        "subresource": access.subresource,
        "verb": access.verb,
        "name": access.name,
        "namespace": namespace if access.namespaced else None,
    }
    review = await client.request(
        "POST",
        "/apis/authorization.k8s.io/v1/selfsubjectaccessreviews",
        {"spec": {"resourceAttributes": attributes}},
    )
    return bool(review["status"]["allowed"])
