"""How the sandbox controllers behave. Most fields are set by the flag of much the same name."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from api.sandboxes.images import CONTROL_IMAGE, RUNTIME_IMAGE
from controller.allowed_domains import MetadataDomains
from controller.cluster_ranges import ClusterRanges, RangeSource
from controller.platform import Platform
from controller.tracing import Tracer

# Nothing tells us when a quota is raised or an admission rule is relaxed.
LONGEST_BACKOFF_SECONDS = 60.0

_NO_RANGES = ClusterRanges()
_PLAIN_KUBERNETES = Platform()


@dataclass(frozen=True, kw_only=True)
class Settings:
    """For `add_sandbox_controllers`. `policies=True` and `hibernation=True` add those features."""

    extensions: bool = True
    """Also control claims, pools and templates."""
    policies: bool = False
    """Also control SandboxPolicies and short forms, whose CRDs must be installed."""
    cluster_domain: str = "cluster.local"
    tracer: Tracer = field(default_factory=Tracer)

    sandbox_workers: int = 100
    sandbox_events: bool = True

    claim_workers: int = 50
    claim_events: bool = True
    claim_observability_annotations: bool = True
    warm_candidate_grace_seconds: float = 2.0
    metadata_domains: MetadataDomains = field(default_factory=MetadataDomains)

    pool_workers: int = 4
    pool_batch_size: int = 300
    pool_max_replicas: int = 0
    pool_replenish_delay_seconds: float = 0.0
    pool_refill_rate: float = 0.0
    pool_readiness_grace_seconds: float = 300.0
    pool_recheck_seconds: float = 60.0
    pool_eviction: bool = True

    template_workers: int = 1
    router_namespace: str = "agent-sandbox-system"
    dns_servers: tuple[str, ...] = ("8.8.8.8", "1.1.1.1")
    blocked_cidrs: tuple[str, ...] = ()
    cluster_dns_cidrs: tuple[str, ...] = ()

    # What the controller finds out about the cluster.
    platform: Platform = _PLAIN_KUBERNETES
    range_sources: tuple[RangeSource, ...] = ()
    """The kinds that it may read to learn the cluster's own addresses, besides pods."""
    cluster_ranges: ClusterRanges = _NO_RANGES
    home_namespace: str = "agent-sandbox-system"
    """The controller's own, which also has `sandbox-dns`."""
    sandbox_dns_address: Callable[[], str] = str
    """Empty where that is not installed."""
    why_unenforced: Callable[[], str] = str
    """Empty unless the cluster was proved to ignore NetworkPolicy."""

    runtime_image: str = RUNTIME_IMAGE
    runtime_classes: Mapping[str, str] = field(default_factory=dict)
    dedicated_namespaces: bool = False
    image_pull_secrets: tuple[str, ...] = ()
    """For pods that run our own images, by name in each pod's namespace."""
    short_form_pull_secrets: tuple[str, ...] = ()
    """The same, for a short form with any image."""

    hibernation: bool = False
    """With `policies`, also act on their `idle`. SandboxActivity's CRD must be installed."""
    resize: bool = False
    """With `hibernation`, a frozen pod gives back its CPU request."""
    snapshots: bool = False
    """With `hibernation`, also serve snapshots, forks and rollbacks."""
    csi_snapshots: bool = False
    """With `snapshots`, use VolumeSnapshots where a volume's driver has a class for them."""
    archiver_image: str = CONTROL_IMAGE
    archive_helpers: int = 8

    def runtime_class(self, runtime: str) -> str:
        """Empty if that runtime of the short form needs none."""
        default = "" if runtime in ("container", "wasm") else runtime
        return self.runtime_classes.get(runtime) or default
