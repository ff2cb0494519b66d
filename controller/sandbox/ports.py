"""A Service's ports, from the ports that the pod's containers declare. No I/O."""

import itertools

from api import ServicePort
from api.model import Json


def service_ports(pod_spec: Json) -> tuple[ServicePort, ...]:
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
