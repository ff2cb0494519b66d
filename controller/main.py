"""`agent-sandbox-controller`. Exit codes: 0 stopped, 1 could not start or go on, 2 bad usage."""

import asyncio
import contextlib
import gc
import logging
import platform
import ssl
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeAlias

import structlog
import uvloop

from api import Client, PersistentVolumeClaim, Pod, Selector, Service, SetupError
from api.client.kubeconfig import own_namespace
from api.sandboxes import names
from api.version import VERSION, revision
from controller.availability import why_no_hibernation, why_no_policies
from controller.builtin import MISSING_CRD_REMEDY, add_sandbox_controllers
from controller.flag_syntax import UsageError, asks_for_help, split_arguments, usage
from controller.flags import FLAGS, IGNORED, SECTIONS
from controller.policy_files import MetadataDomains, read_setting
from controller.runtime.leader import Election, LeadershipLost
from controller.runtime.logs import configure_logging
from controller.runtime.manager import Manager
from controller.runtime.preflight import check_connection
from controller.settings import Settings
from controller.tracing import OtlpTracer, Tracer
from workqueue import TokenBucket

PROGRAM = "agent-sandbox-controller"

_ALLOCATIONS_BETWEEN_COLLECTIONS = 10_000

Options: TypeAlias = Mapping[str, Any]


def main(arguments: Sequence[str] | None = None) -> int:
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
        metadata_domains=MetadataDomains(folder),
        tracer=OtlpTracer(PROGRAM) if options["enable-tracing"] else Tracer(),
    )


async def _run(options: Options) -> None:
    settings, manager = settings_from(options), _manager(options)
    lack, sleepless = await _why_not(options, settings)
    add_sandbox_controllers(
        manager, replace(settings, policies=not lack, hibernation=not sleepless)
    )
    if not options["enable-rest-client-metrics"]:
        manager.metrics.registry.unregister(manager.metrics.requests)
    settling = asyncio.create_task(_settle_in(manager, lack, sleepless))
    try:
        await manager.run()
    finally:
        settling.cancel()
        settings.tracer.flush()


async def _why_not(options: Options, settings: Settings) -> tuple[str, str]:
    """Why it must run without policies, and why without hibernation. Empty where it need not."""
    namespace = options["namespace"] or None
    if settings.dedicated_namespaces and namespace:
        raise SetupError(
            "a controller for one namespace cannot manage others",
            "Drop --namespace or --dedicated-namespaces.",
        )
    if options["policies"] == "false":
        return "--policies is false", "--policies is false"
    async with Client(options["kubeconfig"] or None) as client:
        await check_connection(client)
        insisted = options["policies"] == "true"
        lack = "" if insisted else await why_no_policies(client, settings, namespace)
        return lack, lack or await why_no_hibernation(client, namespace)


async def _settle_in(manager: Manager, lack: str, sleepless: str) -> None:
    # Cached objects hold no cycles, and searching them all for some would stall the loop.
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)
    await manager.working.wait()
    gc.freeze()
    if lack:  # only now, so that a start that fails says one thing
        structlog.get_logger().info("running without policies and the short form", cause=lack)
    elif sleepless:
        structlog.get_logger().warning("running without hibernation", cause=sleepless)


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
