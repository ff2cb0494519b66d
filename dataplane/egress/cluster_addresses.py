"""The cluster's own addresses, which the gateway treats as private even where they are public."""

import ipaddress
import os
from collections.abc import Hashable, Iterable

import structlog
from msgspec import field

from api import Client, Model, Resource, Selector
from api.sandboxes import names
from controller import Cache, Permission
from controller.cluster_ranges import RANGE_SOURCES, ClusterRanges
from controller.process.preflight import why_unavailable


class _ServiceSpec(Model):
    cluster_ips: tuple[str, ...] = field(name="clusterIPs", default=())


class AddressedService(Resource, kind="Service", group="", version="v1"):
    """Before Kubernetes 1.33 no ServiceCIDR says where these addresses come from."""

    spec: _ServiceSpec = _ServiceSpec()


# Sandboxes' own Services are many, and headless.
SERVICE_SELECTOR = Selector.parse(f"!{names.NAME_HASH}")
SERVICE_PERMISSION = Permission(AddressedService, "get", "list", "watch")
RANGE_PERMISSIONS = [Permission(kind, "get", "list", "watch") for kind in RANGE_SOURCES]


class ClusterAddresses:
    """Learns them from what RBAC lets the gateway read, and from the pods that it caches."""

    def __init__(self, cache: Cache) -> None:
        self._cache, self._ranges = cache, ClusterRanges()
        self._api_server = os.environ.get("KUBERNETES_SERVICE_HOST")

    async def follow(self, client: Client, namespace: str | None) -> None:
        """Call it before the cache starts. It can be retried."""
        causes: dict[type[Resource], str] = {
            kind: await why_unavailable(client, [kind], [needed], None)
            for kind, needed in zip(RANGE_SOURCES, RANGE_PERMISSIONS, strict=True)
        }
        causes[AddressedService] = await why_unavailable(
            client, [], [SERVICE_PERMISSION], namespace
        )
        self._ranges.follow(self._cache, [kind for kind in RANGE_SOURCES if not causes[kind]])
        if not causes[AddressedService]:
            self._cache.track(AddressedService)
        for kind, cause in causes.items():
            if cause:
                feature = f"the addresses of {kind.info.plural}"
                structlog.get_logger().warning(f"running without {feature}", cause=cause)

    def holds(self, address: str) -> bool:
        return (
            address == self._api_server
            or self._ranges.may_hold(ipaddress.ip_network(address))
            or bool(
                self._cache.tracked(AddressedService)
                and self._cache.lookup(AddressedService, _by_address, address)
            )
        )


def _by_address(service: AddressedService) -> Iterable[Hashable]:
    return service.spec.cluster_ips
