"""`agent-sandbox-controller`: reads the flags, discovers the features, and runs the manager."""

import asyncio
import gc
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import structlog

from api import PersistentVolumeClaim, Pod, Selector, Service, SetupError
from api.client.kubeconfig import own_namespace
from api.sandboxes import names
from controller import (
    Election,
    LeadershipLost,
    Manager,
    Settings,
    add_sandbox_controllers,
)
from controller.allowed_domains import MetadataDomains, read_setting
from controller.cmd.features import Features
from controller.cmd.flags import FLAGS
from controller.enforcement.monitor import EnforcementMonitor
from controller.networkrules.dns import follow_sandbox_dns
from controller.operator.flags import Options, manager_from, start_logging
from controller.process import program
from controller.process.flags import CommandLine
from controller.process.preflight import MISSING_CRD_REMEDY, retry_startup
from controller.tracing import OtlpTracer, Tracer

_CLEAN_UP_SECONDS = 3


def main(arguments: Sequence[str] | None = None) -> int:
    return program.run_program(FLAGS, ControllerService, arguments)


class ControllerService(program.Service):
    """The manager with the sandbox controllers, and the background tasks that serve them."""

    def __init__(self, command_line: CommandLine) -> None:
        super().__init__()
        options = read_options(command_line.given)
        _start_logging(options, command_line.given)
        self._features = Features(options, settings_from(options))
        self._manager = _manager(options)
        if options["dedicated-namespaces"] and options["namespace"]:
            raise SetupError(
                "a controller for one namespace cannot manage others",
                "Drop --namespace or --dedicated-namespaces.",
            )

    def stop(self) -> None:
        super().stop()
        self._manager.stop()

    async def run(self) -> None:
        manager, features = self._manager, self._features
        if not await self.unless_stopped(retry_startup(features.discover)):
            return
        settings, background = features.settings, [self._after_start()]
        if features.sandbox_dns:
            address = follow_sandbox_dns(manager, settings.home_namespace)
            settings = replace(settings, sandbox_dns_address=address)
        if features.own_pod:
            monitor = EnforcementMonitor(manager, features.own_pod)
            settings = replace(settings, why_unenforced=monitor.why_unenforced)
            background.append(monitor.run())
        add_sandbox_controllers(manager, settings)
        tasks = [*map(asyncio.create_task, background)]
        try:
            await manager.run(handle_signals=False)
        except LeadershipLost as error:
            raise program.FatalError(error) from None
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks, timeout=_CLEAN_UP_SECONDS)
            settings.tracer.flush()

    async def _after_start(self) -> None:
        program.collect_garbage_seldom()
        await self._manager.started.wait()
        gc.freeze()
        self._features.log_findings()  # only now, so that a failed start says one thing
        await program.collect_cycles(lambda: self._manager.idle)


def read_options(given: Mapping[str, str]) -> Options:
    """The command line wins; then a file of the flag's name in the ConfigMap; then the default."""
    folder = Path(given.get("config-dir", FLAGS["config-dir"].default))
    files = {name: read_setting(folder, name) for name in FLAGS if name not in given}
    return FLAGS.read({**{name: text for name, text in files.items() if text}, **given})


def settings_from(options: Options) -> Settings:
    folder = Path(options["config-dir"])
    return Settings(
        **{flag.setting: options[name] for name, flag in FLAGS.items() if flag.setting},
        template_workers=max(1, options["sandbox-template-concurrent-workers"]),
        sandbox_events=not options["disable-sandbox-events"],
        claim_events=not options["disable-claim-events"],
        claim_observability_annotations=not options["disable-claim-observability-annotations"],
        home_namespace=own_namespace() or options["router-namespace"],
        metadata_domains=MetadataDomains(folder),
        tracer=OtlpTracer(FLAGS.program) if options["enable-tracing"] else Tracer(),
    )


def _manager(options: Options) -> Manager:
    ours = Selector.parse(names.NAME_HASH)
    narrowed = (Pod, Service, PersistentVolumeClaim) if options["cache-label-selectors"] else ()
    manager = manager_from(
        options,
        selectors=dict.fromkeys(narrowed, ours),
        lease=_election(options),
        missing_crd_remedy=MISSING_CRD_REMEDY,
    )
    if not options["enable-rest-client-metrics"]:
        manager.metrics.registry.unregister(manager.metrics.requests)
    return manager


def _election(options: Options) -> Election | None:
    if not options["leader-elect"]:
        return None
    if not (namespace := options["leader-election-namespace"] or own_namespace()):
        raise SetupError(
            "outside a cluster there is no default namespace for the leader's Lease",
            "Pass --leader-election-namespace, or --leader-elect=false.",
        )
    return Election(options["leader-election-id"], namespace)


def _start_logging(options: Options, given: Mapping[str, str]) -> None:
    start_logging(options, given)
    if ignored := [flag.name for flag in FLAGS.ignored if flag.name in given]:
        structlog.get_logger().info("ignoring flags that have no meaning here", flags=ignored)


if __name__ == "__main__":
    sys.exit(main())
