"""The flags of `agent-sandbox-controller`. docs/flags.md is generated from this table."""

import ipaddress
import re
from typing import get_args

from api.sandboxes.images import CONTROL_IMAGE, RUNTIME_IMAGE
from api.sandboxes.short_form import Runtime
from controller.operator.flags import (
    KUBECONFIG,
    LEADER_ELECT,
    LOGGING,
    RATE_LIMIT,
    SERVING,
    SHARDING,
    WATCHED_NAMESPACE,
)
from controller.process.flags import (
    NAMESPACE,
    NOT_NEGATIVE,
    POSITIVE,
    Bound,
    Flag,
    FlagTable,
    boolean,
    duration,
    integer,
    items,
    networks,
    number,
    one_of,
)

_NAME = "[a-z0-9][-.a-z0-9]*"


def _addresses(text: str) -> tuple[str, ...]:
    return tuple(str(ipaddress.ip_address(item)) for item in items(text))


def _names(text: str) -> tuple[str, ...]:
    if not all(re.fullmatch(_NAME, item) for item in items(text)):
        raise ValueError("expected names of Secrets, with no namespace")
    return tuple(items(text))


def _runtime_classes(text: str) -> dict[str, str]:
    renamed = {}
    for runtime, _, name in (item.partition("=") for item in items(text)):
        if runtime not in get_args(Runtime) or not re.fullmatch(_NAME, name):
            raise ValueError(f"expected RUNTIME=CLASS, for {', '.join(get_args(Runtime))}")
        renamed[runtime] = name
    return renamed


_ONE_WORD = Bound(lambda text: text.split() == [text], "an image's name")
_WORKERS = Bound(lambda value: 0 < value <= 10_000, "from 1 to 10000")
_RESOLVERS = Bound(lambda servers: 1 <= len(servers) <= 3, "one to three addresses")
_NOT_EVERYTHING = Bound(lambda cidrs: not any(c.endswith("/0") for c in cidrs), "narrower than /0")

_POOL = "sandbox-warm-pool-"

# fmt: off
PROCESS = (
    KUBECONFIG,
    Flag("extensions", boolean, "false", "Also control claims, pools and templates",
         setting="extensions"),
    WATCHED_NAMESPACE,
    Flag("config-dir", str, "/etc/sandbox-config", "Where the optional ConfigMap is mounted"),
    LEADER_ELECT,
    Flag("leader-election-namespace", str, "",
         "The Lease's namespace: by default the pod's own; required outside a cluster", NAMESPACE),
    Flag("leader-election-id", str, "a3317529.agent-sandbox.x-k8s.io", "The Lease's name"),
    SHARDING,
    *RATE_LIMIT,
    Flag("cache-label-selectors", boolean, "false",
         "Cache only the Pods, Services and PVCs of sandboxes, to save memory"),
)
OBSERVABILITY = (
    *SERVING,
    Flag("enable-rest-client-metrics", boolean, "true", "Export rest_client_requests_total"),
    Flag("enable-tracing", boolean, "false", "Export spans by OTLP/gRPC; see OTEL_EXPORTER_OTLP_*"),
    *LOGGING,
    Flag("disable-sandbox-events", boolean, "false", "Record no events on Sandboxes"),
    Flag("disable-claim-events", boolean, "false", "Record no events on claims"),
    Flag("disable-claim-observability-annotations", boolean, "false",
         "Do not write the first-observed time or the trace context on claims"),
)
SANDBOXES = (
    Flag("cluster-domain", str, "cluster.local", "For serviceFQDN", setting="cluster_domain"),
    Flag("sandbox-concurrent-workers", integer, "100", "Sandboxes handled at once",
         _WORKERS, "sandbox_workers"),
    Flag("sandbox-claim-concurrent-workers", integer, "50", "Claims handled at once",
         _WORKERS, "claim_workers"),
    Flag("sandbox-claim-warm-candidate-grace-period", duration, "2s",
         "How long a claim waits for a member that is starting, before it starts cold",
         NOT_NEGATIVE, "warm_candidate_grace_seconds"),
    Flag("sandbox-template-concurrent-workers", integer, "1", "Templates handled at once"),
    Flag("router-namespace", str, "agent-sandbox-system",
         "Where policies expect the router and the egress gateway", NAMESPACE, "router_namespace"),
    Flag("sandbox-dns-servers", _addresses, "8.8.8.8,1.1.1.1",
         "Resolvers for pods under the default policy", _RESOLVERS, "dns_servers"),
    Flag("sandbox-blocked-cidrs", networks, "",
         "More ranges to close, besides the cluster's own. No SandboxPolicy can open them",
         _NOT_EVERYTHING, "blocked_cidrs"),
    Flag("unique-pod-prefixes", str, "auto",
         "Make pods' names differ before their last dash; auto: if AWS's network policy agent is"
         " there at start", one_of("auto", "true", "false")),
    Flag("allow-unenforced-network-policy", boolean, "false",
         "Do not test whether NetworkPolicy is enforced, and start sandboxes even if it is not"),
)
POLICIES = (
    Flag("policies", str, "auto",
         "Control SandboxPolicies and short forms; auto: if their CRDs and RBAC are there at start",
         one_of("auto", "true", "false")),
    Flag("runtime-image", str, RUNTIME_IMAGE, "For a short form that names no image",
         _ONE_WORD, "runtime_image"),
    Flag("image-pull-secrets", _names, "",
         "Secrets, in each pod's own namespace, that pull the default and the archiver's image",
         setting="image_pull_secrets"),
    Flag("short-form-pull-secrets", _names, "",
         "The same, for any image that a short form names", setting="short_form_pull_secrets"),
    Flag("runtime-classes", _runtime_classes, "",
         "Other RuntimeClasses for the short form's runtimes, as in gvisor=runsc,kata=kata-qemu",
         setting="runtime_classes"),
    Flag("dedicated-namespaces", boolean, "false",
         "Let a short form have a namespace of its own, outside its creator's quota",
         setting="dedicated_namespaces"),
    Flag("cluster-dns-cidrs", networks, "",
         "Cluster DNS servers besides those that the controller finds",
         _NOT_EVERYTHING, "cluster_dns_cidrs"),
)
HIBERNATION = (
    Flag("archiver-image", str, CONTROL_IMAGE, "For archiver pods: the controller's own image",
         _ONE_WORD, "archiver_image"),
    Flag("max-archive-helpers", integer, "8",
         "Archiver pods at once. One in each namespace, and any that someone waits for, always run",
         POSITIVE, "archive_helpers"),
)
POOLS = (
    Flag(f"{_POOL}concurrent-workers", integer, "4", "Pools handled at once",
         _WORKERS, "pool_workers"),
    Flag(f"{_POOL}max-replicas", integer, "0", "The most members of any pool; 0 is unlimited",
         NOT_NEGATIVE, "pool_max_replicas"),
    Flag(f"{_POOL}max-batch-size", integer, "300", "Creates or deletes in one round",
         POSITIVE, "pool_batch_size"),
    Flag(f"{_POOL}replenish-delay", duration, "0", "How long after a claim the refill starts",
         NOT_NEGATIVE, "pool_replenish_delay_seconds"),
    Flag(f"{_POOL}max-refill-rate", number, "0", "Creates a second in each pool; 0 is unlimited",
         NOT_NEGATIVE, "pool_refill_rate"),
    Flag(f"{_POOL}readiness-grace-period", duration, "5m", "How long a member may stay unready",
         POSITIVE, "pool_readiness_grace_seconds"),
    Flag(f"{_POOL}unschedulable-recheck-interval", duration, "1m",
         "How often to look again at members that wait for a node",
         POSITIVE, "pool_recheck_seconds"),
    Flag("enable-warm-pool-eviction", boolean, "true",
         "Let the cluster autoscaler evict unclaimed pods", setting="pool_eviction"),
)
# fmt: on

# For Go's runtime and libraries, or for a webhook that no longer exists.
IGNORED = (
    Flag("api-connections", integer, "1", bound=POSITIVE),
    Flag("sandbox-write-behind-window", duration, "0", bound=NOT_NEGATIVE),
    Flag("pprof-block-profile-rate", integer, "0"),
    Flag("pprof-mutex-profile-fraction", integer, "0"),
    *(Flag(name, boolean, "false") for name in ("enable-pprof", "enable-pprof-debug")),
    *(Flag(name, boolean, "false") for name in ("enable-webhook", "manage-webhook-certs")),
    Flag("separate-watch-connection", boolean, "false"),
    Flag("tls-cipher-suites", str, ""),
    *(Flag(f"zap-{name}", str, "") for name in ("stacktrace-level", "time-encoding")),
    *(Flag(f"webhook-{name}", str, "") for name in ("port", "cert-dir", "cert-name", "key-name")),
    *(Flag(f"webhook-{name}", str, "") for name in ("service-name", "namespace")),
)

FLAGS = FlagTable(
    "agent-sandbox-controller",
    {
        "Process": PROCESS,
        "Observability": OBSERVABILITY,
        "Sandboxes": SANDBOXES,
        "Policies and the short form": POLICIES,
        "Hibernation": HIBERNATION,
        "Pools": POOLS,
    },
    ignored=IGNORED,
    description="A file in `--config-dir` that is named like a flag sets that flag at start, unless"
    " the command line does. That folder is the ConfigMap `agent-sandbox-config`.",
)
