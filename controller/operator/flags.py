"""The flags that every controller manager takes, ours too, and the manager that they describe."""

import logging
import math
import re
import ssl
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias

from controller.process.flags import (
    NAMESPACE,
    POSITIVE,
    Bound,
    Flag,
    FlagTable,
    boolean,
    integer,
    number,
    one_of,
)
from controller.process.healthz import tls_from
from controller.process.logs import configure_logging
from controller.runtime.manager import Manager
from workqueue import TokenBucket

Options: TypeAlias = Mapping[str, Any]

PRINTING_COMMANDS = {
    "manifests": "Print all that installs it, for `kubectl apply --server-side -f -`",
    "crds": "Print its CustomResourceDefinitions",
    "rbac": "Print its ServiceAccount and roles",
}

_LEVELS = {
    "debug": logging.DEBUG,
    "info": logging.INFO,
    "warn": logging.WARNING,
    "error": logging.ERROR,
    "panic": logging.CRITICAL,
}
_TLS_VERSIONS = {"VersionTLS12": ssl.TLSVersion.TLSv1_2, "VersionTLS13": ssl.TLSVersion.TLSv1_3}
_FINITE = Bound(math.isfinite, "finite")


def _log_level(text: str) -> int:
    if text.isdecimal():  # a verbosity
        return logging.DEBUG if int(text) else logging.INFO
    if text.lower() not in _LEVELS:
        raise ValueError("expected debug, info, warn, error or a number")
    return _LEVELS[text.lower()]


def _tls_version(text: str) -> ssl.TLSVersion:
    if text and text not in _TLS_VERSIONS:
        raise ValueError("expected VersionTLS12 or VersionTLS13")
    return _TLS_VERSIONS.get(text, ssl.TLSVersion.TLSv1_2)


KUBECONFIG = Flag(
    "kubeconfig", str, "", "Else $KUBECONFIG, ~/.kube/config, or the pod's service account"
)
WATCHED_NAMESPACE = Flag(
    "namespace", str, "", "Watch only this namespace; Roles are then enough", NAMESPACE
)
LEADER_ELECT = Flag("leader-elect", boolean, "true", "Act only while holding the Lease")
SHARDING = Flag(
    "sharding", boolean, "false", "Have every replica work, each on its share of the objects"
)
RATE_LIMIT = (
    Flag("kube-api-qps", number, "-1", "Requests a second; 0 or less is unlimited", _FINITE),
    Flag("kube-api-burst", integer, "10", "Requests at once under that limit", POSITIVE),
)
SERVING = (
    Flag("metrics-bind-address", str, ":8080", "Where to serve /metrics; 0 for nowhere"),
    Flag("health-probe-bind-address", str, ":8081", "Where to serve /healthz and /readyz, or 0"),
    Flag("metrics-secure-serving", boolean, "false", "Serve /metrics over TLS"),
    Flag("metrics-cert-dir", str, "", "The folder with tls.crt and tls.key for that"),
    Flag("tls-min-version", _tls_version, "VersionTLS12", "Or VersionTLS13"),
)
LOGGING = (
    Flag("zap-log-level", _log_level, "info", "debug, info, warn or error"),
    Flag("zap-encoder", str, "json", "The log format", one_of("json", "console")),
    Flag("zap-devel", boolean, "false", "Log at debug level, in the console format"),
)


def operator_flags(name: str) -> FlagTable:
    election = (
        Flag(
            "leader-election-namespace",
            str,
            "",
            "By default the pod's, or the kubeconfig's",
            NAMESPACE,
        ),
        Flag("leader-election-id", str, name, "The Lease's name"),
    )
    webhooks = (
        Flag("webhook-bind-address", str, ":9443", "Where to serve webhooks, if it has any, or 0"),
        Flag(
            "webhook-cert-dir", str, "", "A folder with tls.crt and tls.key. Else it makes its own"
        ),
    )
    sections = {
        "Process": (KUBECONFIG, WATCHED_NAMESPACE, LEADER_ELECT, SHARDING, *election, *RATE_LIMIT),
        "Observability": (*SERVING, *LOGGING),
        "Webhooks": webhooks,
    }
    commands = "".join(f"\n  {name} {each}: {what}" for each, what in PRINTING_COMMANDS.items())
    return FlagTable(name, sections, description=f"Runs the operator. Other commands:{commands}")


def printing_flags(name: str, command: str) -> FlagTable:
    named = Bound(lambda text: text and NAMESPACE.holds(text), NAMESPACE.description)
    flags = (
        Flag("image", str, "", "The image whose entry point runs the operator"),
        Flag("namespace", str, f"{name}-system", "Where it runs. Any other must exist", named),
        Flag("namespaced", boolean, "false", "Serve only that namespace, with a Role"),
        SHARDING,
        Flag("env", _variables, "", "Its environment, as A=1,B=2", once=True),
    )
    return FlagTable(f"{name} {command}", {"Flags": flags}, description=PRINTING_COMMANDS[command])


def _variables(text: str) -> dict[str, str]:
    # A comma that no name follows is part of a value.
    pairs = [each.partition("=") for each in re.split(r",(?=\w+=)", text) if each]
    if not all(name and equals for name, equals, _ in pairs):
        raise ValueError("expected NAME=VALUE,NAME=VALUE")
    return {name: value for name, _, value in pairs}


def manager_from(options: Options, **more: Any) -> Manager:
    qps, tls = options["kube-api-qps"], None
    if options["metrics-secure-serving"]:
        tls = tls_from(Path(options["metrics-cert-dir"]), "--metrics-cert-dir")
        tls.minimum_version = options["tls-min-version"]
    return Manager(
        options["kubeconfig"] or None,
        namespace=options["namespace"] or None,
        sharding=options["sharding"],
        yields_to=options["leader-election-id"],
        metrics_address=address_in(options["metrics-bind-address"]),
        metrics_tls=tls,
        probe_address=address_in(options["health-probe-bind-address"]),
        request_limit=TokenBucket(qps, options["kube-api-burst"]) if qps > 0 else None,
        **more,
    )


def address_in(text: str) -> str | None:
    return None if text in ("", "0") else text


def start_logging(options: Options, given: Mapping[str, str]) -> None:
    if options["zap-devel"]:
        development = {"zap-log-level": logging.DEBUG, "zap-encoder": "console"}
        options = {**options, **{k: v for k, v in development.items() if k not in given}}
    configure_logging(options["zap-log-level"], json=options["zap-encoder"] == "json")
