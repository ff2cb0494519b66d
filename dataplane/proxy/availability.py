"""A cluster that kept the original's CRDs or RBAC lacks our kinds, and may gain them."""

import asyncio
from collections.abc import Callable, Sequence

import structlog

from api import Client, Resource, SetupError
from controller import Permission
from controller.process.preflight import why_unavailable

_RETRY_SECONDS = 0.5
_RECHECK_SECONDS = 30


async def until_available(
    client: Client,
    kind: type[Resource],
    permissions: Sequence[Permission],
    namespace: str | None,
    warning: str,
    on_lack: Callable[[], object] = bool,
) -> None:
    """Logs `warning` once, with what is lacking."""
    has_warned = False
    while True:
        try:
            lack = await why_unavailable(client, [kind], permissions, namespace)
        except SetupError:
            await asyncio.sleep(_RETRY_SECONDS)
            continue
        if not lack:
            return
        if not has_warned:
            structlog.get_logger().warning(warning, cause=lack)
        has_warned = True
        on_lack()
        await asyncio.sleep(_RECHECK_SECONDS)
