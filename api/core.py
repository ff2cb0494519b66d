"""The built-in kinds that we read, cut down to the fields that we use.

`api.kinds` has every built-in kind, with all of its fields.
"""

from collections.abc import Mapping

from msgspec import field

from api.conditions import Status
from api.frozen import EMPTY
from api.model import ABSENT, Model, Opaque
from api.resource import Resource


class Namespace(Resource, group="", version="v1", namespaced=False):
    """A Namespace's metadata."""


class ConfigMap(Resource, group="", version="v1"):
    """A whole ConfigMap."""

    data: Mapping[str, str] = EMPTY
    binary_data: Mapping[str, bytes] = EMPTY
    immutable: bool | None = None


class Secret(Resource, group="", version="v1"):
    """A whole Secret. The values of `data` are the bytes themselves, and not their base64."""

    type: str | None = None
    data: Mapping[str, bytes] = EMPTY
    immutable: bool | None = None


class SchedulingGate(Model):
    name: str


class PodSpec(Model):
    node_name: str = ""
    host_network: bool = False
    scheduling_gates: tuple[SchedulingGate, ...] = ()


class PodIP(Model):
    ip: str


class StateDetail(Model):
    reason: str = ""
    message: str = ""
    exit_code: int | None = None
    finished_at: str | None = None


class ContainerState(Model):
    waiting: StateDetail | None = None
    terminated: StateDetail | None = None


class ContainerStatus(Model):
    name: str
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()
    """Empty once the node has removed the last container, which it may do at once."""
    restart_count: int = 0

    @property
    def ends(self) -> int:
        """How often it has ended. `restart_count` rises only when the next one starts."""
        is_down = self.state.terminated or (self.state.waiting and self.last_state.terminated)
        return self.restart_count + bool(is_down)

    @property
    def restarted(self) -> bool:
        """Or waits for that."""
        return bool(self.restart_count or self.last_state.terminated)


class PodStatus(Status):
    phase: str = ""
    reason_for_phase: str = field(name="reason", default="")
    message: str = ""
    pod_ips: tuple[PodIP, ...] = field(name="podIPs", default=())
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()


class Pod(Resource, group="", version="v1"):
    """The few fields of a Pod that our controllers cache. `api.kinds.core_v1.Pod` has all."""

    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def ready(self) -> bool:
        return self.status.is_true("Ready")

    @property
    def ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")

    @property
    def trouble(self) -> str:
        """Why a container cannot run, such as a failed pull or a crash loop. Empty if none."""
        for container in (*self.status.init_container_statuses, *self.status.container_statuses):
            waiting, ended = container.state.waiting, container.state.terminated
            if waiting and waiting.reason not in ("", "ContainerCreating", "PodInitializing"):
                detail = f": {waiting.message}" if waiting.message else ""
                return f'container "{container.name}" is waiting: {waiting.reason}{detail}'
            if ended and ended.exit_code:
                return (
                    f'container "{container.name}" exited with {ended.exit_code} ({ended.reason})'
                )
        return ""


class WholePod(Resource, kind="Pod", group="", version="v1"):
    """With all of its spec, for a live read. Too large to cache."""

    spec: Opaque = ABSENT


class ServicePort(Model):
    """One port of an `api.Service`."""

    port: int
    name: str = ""
    protocol: str = "TCP"
    target_port: int | str | None = None


class ServiceSpec(Model):
    """The spec of an `api.Service`."""

    cluster_ip: str = field(name="clusterIP", default="")
    selector: Mapping[str, str] = EMPTY
    ports: tuple[ServicePort, ...] = ()


class Service(Resource, group="", version="v1"):
    """A Service's selector and ports. `api.kinds.core_v1.Service` has every field."""

    spec: ServiceSpec = ServiceSpec()


class PersistentVolumeClaim(Resource, group="", version="v1"):
    """A PersistentVolumeClaim whose spec is left undecoded."""

    spec: Opaque = ABSENT


class NetworkPolicy(Resource, group="networking.k8s.io", version="v1"):
    """A NetworkPolicy whose spec is left undecoded."""

    spec: Opaque = ABSENT


class ScaleSpec(Model):
    replicas: int = 0


class ScaleStatus(Model):
    replicas: int = 0
    selector: str = ""


class Scale(Resource, group="autoscaling", version="v1"):
    """An object's `scale` subresource: `spec.replicas`, `status.replicas` and `status.selector`."""

    spec: ScaleSpec = ScaleSpec()
    status: ScaleStatus = ScaleStatus()


class LeaseSpec(Model):
    holder_identity: str = ""
    lease_duration_seconds: int = 0
    acquire_time: str | None = None
    renew_time: str | None = None
    lease_transitions: int = 0


class Lease(Resource, group="coordination.k8s.io", version="v1"):
    """What a leader holds."""

    spec: LeaseSpec = LeaseSpec()


class ObjectReference(Model):
    api_version: str = ""
    kind: str = ""
    namespace: str = ""
    name: str = ""
    uid: str = ""


class EventSeries(Model):
    count: int
    last_observed_time: str


class Event(Resource, group="events.k8s.io", version="v1"):
    """What `ctx.event` and `ctx.warn` record."""

    regarding: ObjectReference = ObjectReference()
    type: str = ""
    reason: str = ""
    action: str = ""
    note: str = ""
    event_time: str | None = None
    series: EventSeries | None = None
    reporting_controller: str = ""
    reporting_instance: str = ""
