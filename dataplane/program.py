"""What the router and the gateway share as programs: flags, probes, signals and exit codes."""

import abc
import asyncio
import contextlib
import gc
import resource
import signal
import sys
from collections.abc import Awaitable, Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import uvloop

from api import SetupError
from api.encoding import use_utf8
from api.version import VERSION, revision
from controller import configure_logging
from controller.process.flags import (
    NAMESPACE,
    NOT_NEGATIVE,
    Flag,
    UsageError,
    asks_for_help,
    boolean,
    duration,
    split_arguments,
    usage,
)
from controller.process.healthz import metrics_routes, probe_routes, serving
from controller.runtime.metrics import Series
from dataplane import ports
from informers.callbacks import log_failure

# As long as a stream may last, so that a rolling update cuts off no command or transfer.
DRAIN_HOURS = 24

_RESTART_SECONDS = 1


@dataclass(frozen=True)
class ProcessSettings:
    """A field for each of `process_flags`."""

    version: bool
    kubeconfig: str
    namespace: str
    bind_address: str
    health_probe_bind_address: str
    metrics_bind_address: str
    shutdown_delay: float
    drain_timeout: float


S = TypeVar("S", bound=ProcessSettings)


class Server(abc.ABC):
    def __init__(self) -> None:
        self.accepting, self.stopping = asyncio.Event(), asyncio.Event()

    @abc.abstractmethod
    async def run(self) -> None: ...

    def stop(self) -> None:
        self.stopping.set()

    async def serve_endpoints(
        self, stack: contextlib.AsyncExitStack, settings: ProcessSettings, metrics: Series
    ) -> None:
        probes = probe_routes(lambda: self.accepting.is_set() and not self.stopping.is_set())
        for purpose, address, routes in (
            ("probes", settings.health_probe_bind_address, probes),
            ("metrics", settings.metrics_bind_address, metrics_routes(metrics.registry)),
        ):
            if address not in ("", "0"):
                await stack.enter_async_context(serving(purpose, address, routes))

    async def unless_stopped(self, wait: Coroutine[Any, Any, object]) -> bool:
        waits = [asyncio.create_task(wait), asyncio.create_task(self.stopping.wait())]
        try:
            done, _ = await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
            for each in done:
                each.result()
        finally:
            for each in waits:
                each.cancel()
        return not self.stopping.is_set()


async def supervised(loop: Callable[[], Awaitable[None]]) -> None:
    """Run a background loop until cancelled. A fault in it must not cut every open stream."""
    while True:
        try:
            return await loop()
        except Exception:
            log_failure("a background task failed; restarting it", task=loop.__qualname__)
        await asyncio.sleep(_RESTART_SECONDS)


def process_flags(port: int) -> tuple[Flag, ...]:
    # fmt: off
    return (
        Flag("version", boolean, "false", "Print the version and exit"),
        Flag("kubeconfig", str, "", "Else $KUBECONFIG, the pod's account, or ~/.kube/config"),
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


def values_of(flags: Mapping[str, Flag], given: Mapping[str, str]) -> dict[str, Any]:
    """Under the names of a Settings' fields."""
    return {
        name.replace("-", "_"): flag.checked(given.get(name, flag.default))
        for name, flag in flags.items()
    }


def run_program(
    name: str,
    sections: Mapping[str, Sequence[Flag]],
    read_settings: Callable[[Mapping[str, str]], S],
    build: Callable[[S], Server],
    arguments: Sequence[str] | None,
) -> int:
    use_utf8()
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if asks_for_help(arguments):
            print(usage(name, sections))
            return 0
        flags = {flag.name: flag for section in sections.values() for flag in section}
        settings = read_settings(split_arguments(arguments, flags))
        if settings.version:
            print(f"{name}, version v{VERSION} (revision: {revision()})")
            return 0
        configure_logging()
        _allow_many_connections()
        uvloop.run(_run(lambda: build(settings)))
    except UsageError as error:
        print(f"{name}: {error}. See --help.", file=sys.stderr)
        return 2
    except SetupError as error:
        print(f"{name}: {error}", file=sys.stderr)
        return 1
    return 0


async def _run(build: Callable[[], Server]) -> None:
    server = build()
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, server.stop)
    gc.freeze()  # or each full collection would search all the modules, in the middle of a request
    await server.run()


def _allow_many_connections() -> None:
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
