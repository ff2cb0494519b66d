"""The headless Service that gives a Sandbox its DNS name."""

from api import Pod, Sandbox, Service, ServiceSpec, unpack
from api.mergepatch import changes, diff, pruned
from api.model import Json
from controller import Context, child_of
from controller.sandbox.children import (
    Problem,
    adoption,
    create_or_find,
    hash_label,
    patch_child,
    pod_selector,
    reported_as,
    require_ours_or_adoptable,
)
from controller.sandbox.ports import service_ports


async def sync_service(sandbox: Sandbox, pod: Pod | None, ctx: Context) -> bool:
    """Return whether the Sandbox has a Service of its own."""
    wanted, service = sandbox.spec.service, ctx.cache.get(Service, sandbox.key)
    with reported_as("SandboxServiceFailed"):
        if wanted is False:
            await delete_service(sandbox, ctx)
            return False
        if wanted is None and (service is None or service.controller_ref is None):
            return False
        service = service or await create_or_find(_new_service(sandbox), ctx)
        require_ours_or_adoptable(service, sandbox)
        _require_headless(service)
        if service.deleting:
            return False
        await patch_child(service, _repair(sandbox, service, pod), sandbox, ctx)
    return True


async def delete_service(sandbox: Sandbox, ctx: Context) -> None:
    service = ctx.cache.get(Service, sandbox.key)
    if service is not None and service.controlled_by(sandbox):
        await ctx.delete(service)


def _new_service(sandbox: Sandbox) -> Service:
    ports = service_ports(unpack(sandbox.spec.pod_template.spec))
    return Service(
        metadata=child_of(sandbox, labels=hash_label(sandbox)),
        spec=ServiceSpec(cluster_ip="None", selector=pod_selector(sandbox), ports=ports),
    )


def _require_headless(service: Service) -> None:
    if service.controller_ref is None and service.spec.cluster_ip not in ("", "None"):
        raise Problem(
            f'cannot adopt service "{service.name}": ClusterIP is "{service.spec.cluster_ip}"'
            ' (expected "None", field is immutable)',
            "NameTaken",
        )


def _repair(sandbox: Sandbox, service: Service, pod: Pod | None) -> Json:
    wanted = _new_service(sandbox).spec
    spec: Json = {}
    # Narrowing the selector before the pod has the labels would drop its endpoint.
    if pod is None or wanted.selector.items() <= pod.labels.items():
        spec["selector"] = diff(service.spec.selector, wanted.selector)
    if sandbox.spec.service and service.spec.ports != wanted.ports:
        spec["ports"] = wanted.ports
    labels = changes(service.labels, hash_label(sandbox))
    return pruned({"metadata": {"labels": labels} | adoption(service, sandbox), "spec": spec})
