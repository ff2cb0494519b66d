"""The headless Service that gives a Sandbox its DNS name."""

import itertools

from api import Pod, Sandbox, Service, ServicePort, ServiceSpec, unpack
from api.mergepatch import changes, diff, pruned
from api.model import Json
from controller import Context, RetryError, child_of
from controller.sandbox.children import (
    adoption,
    child_errors,
    create_or_find,
    hash_label,
    patch_child,
    pod_selector,
    require_ours_or_adoptable,
)


async def sync_service(sandbox: Sandbox, pod: Pod | None, ctx: Context) -> bool:
    """Return whether the Sandbox has a Service of its own."""
    wanted, service = sandbox.spec.service, ctx.cache.get(Service, sandbox.key)
    with child_errors("SandboxServiceFailed"):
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
        raise RetryError(
            "NameTaken",
            f'cannot adopt service "{service.name}": ClusterIP is "{service.spec.cluster_ip}"'
            ' (expected "None", field is immutable)',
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


def service_ports(pod_spec: Json) -> tuple[ServicePort, ...]:
    """From the ports that the pod's containers declare."""
    sidecars = [
        c for c in pod_spec.get("initContainers") or () if c.get("restartPolicy") == "Always"
    ]
    declared = [
        ((port["containerPort"], port.get("protocol") or "TCP"), port.get("name"))
        for container in (*pod_spec["containers"], *sidecars)
        for port in container.get("ports") or ()
        if port.get("containerPort")
    ]
    named: dict[tuple[int, str], str] = {}
    for endpoint, name in declared:
        if name and name not in named.values():
            named.setdefault(endpoint, name)
    for number, protocol in sorted({endpoint for endpoint, _ in declared} - named.keys()):
        base = f"p-{number}-{protocol.lower()}"
        candidates = itertools.chain([base], (f"{base}-{n}" for n in itertools.count(2)))
        named[number, protocol] = next(name for name in candidates if name not in named.values())
    return tuple(
        ServicePort(name=name, protocol=protocol, port=number, target_port=number)
        for (number, protocol), name in sorted(named.items())
    )
