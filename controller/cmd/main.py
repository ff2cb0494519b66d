"""`agent-sandbox-controller`. Exit codes: 0 stopped, 1 could not start or go on, 2 bad usage."""

import asyncio
import contextlib
import gc
import logging
import platform
import socket
import ssl
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, TypeAlias

import structlog
import uvloop

from api import Client, Key, PersistentVolumeClaim, Pod, Selector, Service, SetupError
from api.client.kubeconfig import own_namespace
from api.core import WholePod
from api.encoding import use_utf8
from api.sandboxes import names
from api.version import VERSION, revision
from controller.allowed_domains import MetadataDomains, read_setting
from controller.builtin import MISSING_CRD_REMEDY, add_sandbox_controllers
from controller.cluster_ranges import RANGE_SOURCES
from controller.cmd.features import (
    why_no_hibernation,
    why_no_network_check,
    why_no_policies,
    why_no_sandbox_dns,
    why_unreadable,
)
from controller.cmd.flags import FLAGS, IGNORED, SECTIONS
from controller.enforcement.monitor import EnforcementMonitor
from controller.networkrules.dns import follow_sandbox_dns
from controller.process.flags import UsageError, asks_for_help, split_arguments, usage
from controller.process.logs import configure_logging
from controller.process.preflight import check_connection, retry_startup, starting_up
from controller.runtime.leader_election import Election, LeadershipLost
from controller.runtime.manager import Manager
from controller.settings import Settings
from controller.tracing import OtlpTracer, Tracer
from workqueue import TokenBucket

PROGRAM = "agent-sandbox-controller"

_ALLOCATIONS_BETWEEN_COLLECTIONS = 10_000
_CLEAN_UP_SECONDS = 3

Options: TypeAlias = Mapping[str, Any]


def main(arguments: Sequence[str] | None = None) -> int:
    use_utf8()
    arguments = sys.argv[1:] if arguments is None else arguments
    try:
        if asks_for_help(arguments):
            print(usage(PROGRAM, SECTIONS))
            return 0
        given = split_arguments(arguments, FLAGS)
        options = read_options(given)
        if options["version"]:
            print(f"{PROGRAM}, version v{VERSION} (revision: {revision()})")
            print(f"  agent-sandbox-py on Python {platform.python_version()}, {platform.machine()}")
            return 0
        _start_logging(options, given)
        with contextlib.suppress(KeyboardInterrupt):  # before the manager handles it
            uvloop.run(_run(options))
    except UsageError as error:
        print(f"{PROGRAM}: {error}. See --help.", file=sys.stderr)
        return 2
    except (SetupError, LeadershipLost) as error:
        print(f"{PROGRAM}: {error}", file=sys.stderr)
        return 1
    return 0


def read_options(given: Mapping[str, str]) -> Options:
    """The command line wins; then a file of the flag's name in the ConfigMap; then the default."""
    folder = Path(given.get("config-dir", FLAGS["config-dir"].default))
    options = {}
    for name, flag in FLAGS.items():
        text = given[name] if name in given else read_setting(folder, name) or flag.default
        options[name] = flag.checked(text)
    return options


def settings_from(options: Options) -> Settings:
    folder = Path(options["config-dir"]) if options["extensions"] else None
    return Settings(
        **{flag.setting: options[name] for name, flag in FLAGS.items() if flag.setting},
        template_workers=max(1, options["sandbox-template-concurrent-workers"]),
        sandbox_events=not options["disable-sandbox-events"],
        claim_events=not options["disable-claim-events"],
        claim_observability_annotations=not options["disable-claim-observability-annotations"],
        sandbox_dns_namespace=own_namespace() or options["router-namespace"],
        metadata_domains=MetadataDomains(folder),
        tracer=OtlpTracer(PROGRAM) if options["enable-tracing"] else Tracer(),
    )


@dataclass
class _Features:
    """What this cluster lets the controller do."""

    settings: Settings
    sandbox_dns: bool = False
    own_pod: WholePod | None = None
    """Set if it may run canaries beside the pod that it runs in."""
    lacking: list[tuple[int, str, str]] = field(default_factory=list)
    """For each that is off: a log level, what it is, and why."""

    def has(self, what: str, why_not: str, level: int = logging.WARNING) -> bool:
        if why_not:
            self.lacking.append((level, what, why_not))
        return not why_not


async def _run(options: Options) -> None:
    configured, manager = settings_from(options), _manager(options)
    features = await retry_startup(lambda: _find_features(options, configured))
    settings, background = features.settings, [_settle_in(manager, features)]
    if features.sandbox_dns:
        address = follow_sandbox_dns(manager, settings.sandbox_dns_namespace)
        settings = replace(settings, sandbox_dns_address=address)
    if features.own_pod:
        monitor = EnforcementMonitor(manager, features.own_pod)
        settings = replace(settings, why_unenforced=monitor.why_unenforced)
        background.append(monitor.run())
    add_sandbox_controllers(manager, settings)
    if not options["enable-rest-client-metrics"]:
        manager.metrics.registry.unregister(manager.metrics.requests)
    tasks = [*map(asyncio.create_task, background)]
    try:
        await manager.run()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.wait(tasks, timeout=_CLEAN_UP_SECONDS)
        settings.tracer.flush()


async def _find_features(options: Options, settings: Settings) -> _Features:
    namespace, found = options["namespace"] or None, _Features(settings)
    if settings.dedicated_namespaces and namespace:
        raise SetupError(
            "a controller for one namespace cannot manage others",
            "Drop --namespace or --dedicated-namespaces.",
        )
    async with Client(options["kubeconfig"] or None) as client:
        await check_connection(client)
        lack = "--policies is false" if options["policies"] == "false" else ""
        if options["policies"] == "auto":
            lack = await why_no_policies(client, settings, namespace)
        hibernation = policies = found.has("policies and the short form", lack, logging.INFO)
        if policies:
            hibernation = found.has("hibernation", await why_no_hibernation(client, namespace))
            lack = await why_no_sandbox_dns(client, settings.sandbox_dns_namespace)
            found.sandbox_dns = found.has("names for peers", lack)
        found.settings = replace(settings, policies=policies, hibernation=hibernation)
        if policies or settings.extensions:
            await _find_network_features(client, options, found)
    return found


async def _find_network_features(client: Client, options: Options, found: _Features) -> None:
    sources = [
        kind
        for kind in RANGE_SOURCES
        if found.has(f"the ranges of {kind.info.plural}", await why_unreadable(client, kind))
    ]
    found.settings = replace(found.settings, range_sources=tuple(sources))
    check = "the check that NetworkPolicy is enforced"
    if options["allow-unenforced-network-policy"]:
        found.has(check, "--allow-unenforced-network-policy is set")
        return
    # Only a pod knows an image that the cluster can run, so a local process starts no canaries.
    if namespace := own_namespace():
        if not found.has(check, await why_no_network_check(client, namespace)):
            return
        with starting_up():
            found.own_pod = await client.find(WholePod, Key(namespace, socket.gethostname()))
    if found.own_pod is None:
        found.has(check, "the controller does not run in a pod of this cluster", logging.INFO)


async def _settle_in(manager: Manager, features: _Features) -> None:
    # Cached objects hold no cycles, and searching them all for some would stall the loop.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    await manager.working.wait()
    gc.freeze()
    for level, what, cause in features.lacking:  # only now, so that a failed start says one thing
        structlog.get_logger().log(level, f"running without {what}", cause=cause)


def _manager(options: Options) -> Manager:
    ours, qps = Selector.parse(names.NAME_HASH), options["kube-api-qps"]
    narrowed = (Pod, Service, PersistentVolumeClaim) if options["cache-label-selectors"] else ()
    return Manager(
        options["kubeconfig"] or None,
        namespace=options["namespace"] or None,
        selectors=dict.fromkeys(narrowed, ours),
        lease=_election(options),
        metrics_address=_address(options["metrics-bind-address"]),
        metrics_tls=_metrics_tls(options),
        probe_address=_address(options["health-probe-bind-address"]),
        request_limit=TokenBucket(qps, options["kube-api-burst"]) if qps > 0 else None,
        missing_crd_remedy=MISSING_CRD_REMEDY,
    )


def _address(text: str) -> str | None:
    return None if text in ("", "0") else text


def _election(options: Options) -> Election | None:
    if not options["leader-elect"]:
        return None
    if not (namespace := options["leader-election-namespace"] or own_namespace()):
        raise SetupError(
            "outside a cluster there is no default namespace for the leader's Lease",
            "Pass --leader-election-namespace, or --leader-elect=false.",
        )
    return Election(options["leader-election-id"], namespace)


def _metrics_tls(options: Options) -> ssl.SSLContext | None:
    if not options["metrics-secure-serving"]:
        return None
    folder, tls = Path(options["metrics-cert-dir"]), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.minimum_version = options["tls-min-version"]
    try:
        tls.load_cert_chain(folder / "tls.crt", folder / "tls.key", password="")
    except OSError as error:
        raise SetupError(
            f"cannot load tls.crt and tls.key from {folder.resolve()}: {error.strerror}",
            "Point --metrics-cert-dir at a folder that has them.",
        ) from None
    return tls


def _start_logging(options: Options, given: Mapping[str, str]) -> None:
    developing = options["zap-devel"]
    level = (
        logging.DEBUG if developing and "zap-log-level" not in given else options["zap-log-level"]
    )
    encoder = "console" if developing and "zap-encoder" not in given else options["zap-encoder"]
    configure_logging(level, json=encoder == "json")
    if ignored := [flag.name for flag in IGNORED if flag.name in given]:
        structlog.get_logger().info("ignoring flags that have no meaning here", flags=ignored)


if __name__ == "__main__":
    sys.exit(main())
