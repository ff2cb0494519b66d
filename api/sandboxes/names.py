"""The labels and annotations of the sandbox API. Clients compare them, so they are exact."""

import functools

GROUP = "agents.x-k8s.io"
EXTENSIONS_GROUP = "extensions.agents.x-k8s.io"
OUR_GROUP = "sandbox.k8s.io"

# Labels
ADOPTABLE = f"{GROUP}/adoptable"
CLAIM_UID = f"{GROUP}/claim-uid"
CREATED_BY = f"{GROUP}/created-by"
LAUNCH_TYPE = f"{GROUP}/launch-type"
NAME_HASH = f"{GROUP}/sandbox-name-hash"
POD_TEMPLATE_HASH = f"{GROUP}/sandbox-pod-template-hash"
POOL_HASH = f"{GROUP}/warm-pool-sandbox"
SANDBOX_UID = f"{GROUP}/sandbox-uid"
TEMPLATE_CONTENT_HASH = f"{GROUP}/sandbox-template-hash"
TEMPLATE_HASH = f"{GROUP}/sandbox-template-ref-hash"

# Annotations
CLIENT_REQUESTED_AT = f"{GROUP}/client-first-requested-at"
WEBHOOK_OBSERVED_AT = f"{GROUP}/webhook-first-observed-at"
CLAIM_NAME = f"{GROUP}/claim-name"
FIRST_OBSERVED_AT = f"{GROUP}/controller-first-observed-at"
FIRST_READY_AT = f"{GROUP}/claim-first-ready-at"
POD_NAME = f"{GROUP}/pod-name"
PROPAGATED_ANNOTATIONS = f"{GROUP}/propagated-annotations"
PROPAGATED_LABELS = f"{GROUP}/propagated-labels"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"
SANDBOX_NAME = f"{GROUP}/sandbox-name"
TEMPLATE_NAME = f"{GROUP}/sandbox-template-ref"
TRACE_CONTEXT = "opentelemetry.io/trace-context"

# Labels that only this implementation knows
API_KEY = f"{OUR_GROUP}/api-key"  # on what the E2B API made: the name of the SandboxKey
ARCHIVER = f"{OUR_GROUP}/archiver"  # on a helper pod; also the name of its scheduling gate
BATCH = f"{OUR_GROUP}/batch"  # on the claims of one `sandboxctl claim --count`
CREDENTIAL = f"{OUR_GROUP}/credential"
DNS_RULES = f"{OUR_GROUP}/dns-rules"  # on a pod for which a peer does not open the cluster's DNS
ENV_FOR_COMMANDS = f"{OUR_GROUP}/env-for-commands"  # on a claim; also read as an annotation
INJECT_RUNTIME = f"{OUR_GROUP}/inject-runtime"  # also read as an annotation
PEER_NAME = f"{OUR_GROUP}/name"
POLICY = f"{OUR_GROUP}/policy"  # also read as an annotation, and the name of the scheduling gate
SECRET = f"{OUR_GROUP}/secret"  # also read as an annotation
SHORT_FORM_UID = f"{OUR_GROUP}/short-form-uid"
SNAPSHOT_STORE = f"{OUR_GROUP}/snapshot-store"  # on a Sandbox that holds a snapshot's files

# Annotations that only this implementation knows
ALLOWED_POLICIES = f"{OUR_GROUP}/allowed-policies"
ARCHIVE_REQUESTED = f"{OUR_GROUP}/archive-requested"
AWAITING_FILES = f"{OUR_GROUP}/awaiting-files"  # no request reaches it; the value says from whom
COLD_START = f"{OUR_GROUP}/cold-start"  # on a claim whose volume is to be a clone
COMMAND_ENV = f"{OUR_GROUP}/command-env"  # on a Sandbox: its claim's variables for commands
CONFINEMENT = f"{OUR_GROUP}/confinement"
CPU_REQUEST = f"{OUR_GROUP}/cpu-request"  # on a pod that has given it back while frozen
CREATED_FOR = f"{OUR_GROUP}/created-for"  # on a PVC: the UID of a Sandbox that awaited files
DEFAULT_TTL = f"{OUR_GROUP}/default-ttl"  # on a pool, and on a Sandbox that was claimed from it
E2B = f"{OUR_GROUP}/e2b"  # beside API_KEY: what the E2B API knows of the object, as JSON
ENFORCES = f"{OUR_GROUP}/enforces"
HIBERNATION = f"{OUR_GROUP}/hibernation"
KEEP_ARCHIVE = f"{OUR_GROUP}/keep-archive"
MAX_REPLICAS = f"{OUR_GROUP}/max-replicas"  # on a pool that sizes itself
MAX_TTL = f"{OUR_GROUP}/max-ttl"  # where DEFAULT_TTL is
MIN_REPLICAS = f"{OUR_GROUP}/min-replicas"
NETWORK_POLICY = f"{OUR_GROUP}/network-policy"  # "required" or "unmanaged"
OUTDATED_POD = f"{OUR_GROUP}/outdated-pod"  # on a Sandbox: the UID of a pod to replace
# On a claim: the shutdownTime that its pool set, and the one that its author gave, if any.
POOL_DEADLINE = f"{OUR_GROUP}/pool-deadline"
REQUESTED_DEADLINE = f"{OUR_GROUP}/requested-deadline"
PUBLISHED = f"{OUR_GROUP}/published"
READY_ONCE_LISTENING = f"{OUR_GROUP}/ready-once-listening"  # on a pod that probes only sandboxd
REPLACES = f"{OUR_GROUP}/replaces"  # on a pod: why its Sandbox lost the one before
REQUESTED_MODE = f"{OUR_GROUP}/requested-mode"  # on a claim, until its Sandbox has that mode
REQUESTED_UPGRADE = f"{OUR_GROUP}/requested-upgrade"  # on a claim, until it is done or refused
RESTORES = f"{OUR_GROUP}/restores"  # on a PVC that was made for an archive's files
RUNS_IN = f"{OUR_GROUP}/runs-in"
SCALE_DOWN_AFTER = f"{OUR_GROUP}/scale-down-after"  # beside MAX_REPLICAS
SHORT_FORM = f"{OUR_GROUP}/short-form"
SNAPSHOT = f"{OUR_GROUP}/snapshot"  # on a template; also read as a label
SOURCE_CREATED_AT = f"{OUR_GROUP}/source-created-at"
SUPERVISED = f"{OUR_GROUP}/supervised"  # on a pod whose record the router is to follow
TRUST_STORE = f"{OUR_GROUP}/trust-store"  # as PUBLISHED, but of the store for Java
TRUSTED_POLICIES = f"{OUR_GROUP}/trusted-policies"  # on a credential's Secret
UPGRADE_REFUSED = f"{OUR_GROUP}/upgrade-refused"  # on a claim: why
VOLUME_SOURCE = f"{OUR_GROUP}/volume-source"  # on a Sandbox that awaits files: see VolumeSource
USER = f"{OUR_GROUP}/user"

ARCHIVE_FINALIZER = f"{OUR_GROUP}/archive"
NAMESPACE_FINALIZER = f"{OUR_GROUP}/dedicated-namespace"
POLICY_FINALIZER = f"{OUR_GROUP}/confines-sandboxes"
ROLLBACK_FINALIZER = f"{OUR_GROUP}/rollback"


def known_creator(label: str | None) -> str:
    """Users write the created-by label. This keeps it to a few values, for pods and metrics."""
    return label if label in ("controller", "go-client", "python-client") else "unknown"


@functools.lru_cache(maxsize=1024)
def name_hash(name: str) -> str:
    """32-bit FNV-1a, in hex. Selectors in live clusters depend on this exact value."""
    state = 0x811C9DC5
    for byte in name.encode():
        state = ((state ^ byte) * 0x01000193) & 0xFFFFFFFF
    return f"{state:08x}"
