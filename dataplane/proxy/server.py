"""The life of a proxy's process: its common flags, its probes, and its shutdown."""

import abc
import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import structlog

from controller.process.flags import NAMESPACE, NOT_NEGATIVE, Flag, duration
from controller.process.healthz import metrics_routes, probe_routes, serving
from controller.process.metrics import MetricSet
from controller.process.program import Service, first_cause
from dataplane import ports
from informers.callbacks import log_failure

S = TypeVar("S", bound="ServerSettings")

# As long as a stream may last, so that a rolling update cuts off no command or transfer.
DRAIN_HOURS = 24

_RESTART_SECONDS = 1


def server_flags(port: int) -> tuple[Flag, ...]:
    # fmt: off
    return (
        Flag("kubeconfig", str, "", "Else $KUBECONFIG, ~/.kube/config, or the pod's account"),
        Flag("namespace", str, "", "Serve only this namespace; a Role is then enough", NAMESPACE),
        Flag("bind-address", str, f":{port}", "Where to serve sandboxes"),
        Flag("health-probe-bind-address", str, f":{ports.PROBES}",
             "Where to serve /healthz and /readyz, or 0"),
        Flag("metrics-bind-address", str, f":{ports.METRICS}", "Where to serve /metrics, or 0"),
        Flag("shutdown-delay", duration, "5s",
             "How long to accept after SIGTERM, while the Service catches up", NOT_NEGATIVE),
        Flag("drain-timeout", duration, f"{DRAIN_HOURS}h",
             "How long requests then get to end. It exits as soon as they have", NOT_NEGATIVE),
    )
    # fmt: on


@dataclass(frozen=True)
class ServerSettings:
    """A field for each of `server_flags`. Durations are in seconds."""

    kubeconfig: str
    namespace: str
    bind_address: str
    health_probe_bind_address: str
    metrics_bind_address: str
    shutdown_delay: float
    drain_timeout: float

    @classmethod
    def of(cls, values: Mapping[str, Any]) -> Self:
        """From values under their flags' names."""
        return cls(**{name.replace("-", "_"): value for name, value in values.items()})


class Server(Service, Generic[S]):
    """A proxy's process. It is ready from when it accepts connections until it is told to stop."""

    def __init__(self, settings: S, metrics: MetricSet) -> None:
        super().__init__()
        self._settings, self._registry = settings, metrics.registry
        self.accepting = asyncio.Event()

    @abc.abstractmethod
    async def serve(self) -> None:
        """Sync the caches, listen, call `accept_until_stopped`, and then drain."""

    async def run(self) -> None:
        metrics = metrics_routes(self._registry)
        probes = probe_routes(self._why_unready)
        try:
            async with contextlib.AsyncExitStack() as stack:
                for purpose, address, routes in (
                    ("probes", self._settings.health_probe_bind_address, probes),
                    ("metrics", self._settings.metrics_bind_address, metrics),
                ):
                    if address not in ("", "0"):
                        await stack.enter_async_context(serving(purpose, address, routes))
                await self.serve()
        except ExceptionGroup as group:
            raise first_cause(group) from None

    async def _why_unready(self) -> str:
        if self.stopping.is_set():
            return "it is stopping"
        return "" if self.accepting.is_set() else "the caches have not synced"

    async def accept_until_stopped(self) -> None:
        """Return a while after `stop`, since the Service sends connections until it catches up."""
        self.accepting.set()
        structlog.get_logger().info("started", address=self._settings.bind_address)
        await self.stopping.wait()
        await asyncio.sleep(self._settings.shutdown_delay)


async def supervised(loop: Callable[[], Awaitable[None]]) -> None:
    """Run a background loop until cancelled. A fault in it must not cut every open stream."""
    while True:
        try:
            return await loop()
        except Exception:
            log_failure("a background task failed; restarting it", task=loop.__qualname__)
        await asyncio.sleep(_RESTART_SECONDS)
