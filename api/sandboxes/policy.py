"""The SandboxPolicy kind. Its spec is also the short form's `spec.policy`."""

from collections.abc import Mapping
from datetime import datetime
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from api.conditions import Status
from api.crd.markers import limits, validation
from api.frozen import EMPTY
from api.model import Model
from api.resource import Column, Resource
from api.sandboxes.detection import Detection
from api.sandboxes.egress import Egress, Port
from api.sandboxes.idle import CheckedIdleRules
from api.sandboxes.names import OUR_GROUP, POLICY, SOURCE_CREATED_AT
from api.sandboxes.sandbox import AGE_COLUMN, MESSAGE_COLUMN, READY_COLUMN, REASON_COLUMN

# The reasons of Ready for a sandbox that cannot be confined as its policy says.
POLICY_NOT_FOUND = "PolicyNotFound"
POLICY_VIOLATED = "PolicyViolated"
LANDLOCK_UNAVAILABLE = "LandlockUnavailable"
DETECTION_UNAVAILABLE = "DetectionUnavailable"
SANDBOXD_MISSING = "SandboxdMissing"
NETWORK_POLICY_CONFLICT = "NetworkPolicyConflict"
NETWORK_POLICY_NOT_ENFORCED = "NetworkPolicyNotEnforced"
POLICY_FAULTS = (
    *(POLICY_NOT_FOUND, POLICY_VIOLATED, LANDLOCK_UNAVAILABLE, SANDBOXD_MISSING),
    *(NETWORK_POLICY_CONFLICT, NETWORK_POLICY_NOT_ENFORCED, DETECTION_UNAVAILABLE),
)

# What resolves peers' names: its Service and the `app` label of its pods, and their port.
SANDBOX_DNS = "sandbox-dns"
MOST_PEERS = 64
SANDBOX_DNS_PORT = 5353

ObjectName: TypeAlias = Annotated[
    str, limits(maxLength=63, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")
]

_OCTET = "(0|[1-9][0-9]{0,2})"
_WELL_FORMED = rf"^({_OCTET}([.]{_OCTET}){{3}}|[0-9a-fA-F]*:[0-9a-fA-F:.]+)/{_OCTET}$"
# CEL's own CIDR functions are closed to CRDs on Kubernetes 1.30, and too costly on 1.31.
_NO_HOST_BITS = (
    "[int(self.split('/')[1])].all(bits, [0, 1, 2, 3].all(i, bits >= 8 * i + 8"
    " || int(self.split('/')[0].split('.')[i])"
    " % [256, 128, 64, 32, 16, 8, 4, 2][bits > 8 * i ? bits - 8 * i : 0] == 0))"
)
_Cidr: TypeAlias = Annotated[
    str,
    limits(maxLength=43, format="cidr"),
    validation(
        f"self.matches('{_WELL_FORMED}') && !self.matches('^(?i)::ffff:')"
        f" && (self.contains(':') || {_NO_HOST_BITS})",
        "must be a range with no host bits, such as 203.0.113.0/24 or 203.0.113.7/32",
    ),
    validation(
        "!self.matches('^(?i)(169[.]254[.].*/(1[6-9]|[23].)|fe[89ab].:.*/...?)$')",
        "link-local addresses, where clouds serve credentials, cannot be listed",
    ),
]
_Namespace: TypeAlias = Annotated[
    str, limits(maxLength=63, pattern=r"^[a-z0-9]([-a-z0-9]*[a-z0-9])?$")
]
_Path: TypeAlias = Annotated[
    str,
    limits(maxLength=256),
    validation(
        r"self == '/' || (self.matches('^(/[^/*\\x00]+)+$') && !self.matches('/[.][.]?(/|$)'))",
        "must be an absolute path, with no '*', '.' or '..', and no '/' at its end",
    ),
]
_Paths: TypeAlias = Annotated[tuple[_Path, ...], limits(maxItems=64)]
_NetworkPolicyName: TypeAlias = Annotated[
    str, limits(maxLength=253, pattern=r"^[a-z0-9]([-a-z0-9.]*[a-z0-9])?$")
]
_Profile: TypeAlias = Annotated[str, limits(maxLength=256, pattern=r"^[-\w]+([./][-\w]+)*$")]


class Peer(Model):
    """Give one of cidr, sandbox, policy and namespace."""

    cidr: _Cidr = ""
    """A range of addresses. Private ranges inside a wider one stay closed, and the cluster's own always do."""
    sandbox: ObjectName = ""
    """The Sandbox of this name in the same namespace, if it has a policy."""
    policy: ObjectName = ""
    """Every sandbox in the same namespace that is under the policy of this name."""
    namespace: _Namespace = ""
    """The pods of this namespace, such as a database's. A short form's own policy cannot name one."""
    labels: Annotated[Mapping[str, str], limits(minProperties=1, maxProperties=16)] = EMPTY
    """With namespace, only the pods that have all of these labels."""
    ports: Annotated[tuple[Port, ...], limits(minItems=1, maxItems=64)] = ()
    """The ports that are connected to. By default all, but in allowFrom not sandboxd's: 8080, 8888 and 9090."""
    protocol: Literal["TCP", "UDP", "SCTP"] | None = None
    """By default TCP if ports are listed, and otherwise any."""


_ONE_TARGET = validation(
    "[has(self.cidr), has(self.sandbox), has(self.policy), has(self.__namespace__)]"
    ".filter(given, given).size() == 1 && (has(self.__namespace__) || !has(self.labels))",
    "give exactly one of cidr, sandbox, policy and namespace, and labels only with namespace",
)
_Peers: TypeAlias = Annotated[tuple[Annotated[Peer, _ONE_TARGET], ...], limits(maxItems=MOST_PEERS)]


class ProcessRules(Model):
    run_as_user: Annotated[int, Meta(ge=1, le=2**31 - 1)] | None = None
    """Replaces the pod's user."""
    seccomp_profile: _Profile = ""
    """A profile on the node, in place of the container runtime's default."""
    app_armor_profile: _Profile = ""
    """RuntimeDefault, or the name of a profile on the node. The node must have AppArmor."""


class FilesystemRules(Model):
    read_only: _Paths = ("/",)
    """What may be read and run, with all below it. Nothing else may, except what is writable."""
    writable: _Paths = ("/workspace", "/tmp", "/dev/shm")
    """What may also be changed. A list replaces the default."""
    best_effort: bool = False
    """Run without these rules where Landlock or sandboxd is absent, instead of failing."""


_CheckedFilesystemRules: TypeAlias = Annotated[
    FilesystemRules,
    validation("!('/' in self.writable)", "/ cannot be writable", ".writable"),
    validation(
        "self.readOnly.all(r, self.writable.all(w, r != w && !r.startsWith(w + '/')))",
        "a path cannot be read-only at or below a writable one",
        ".readOnly",
    ),
]


class SandboxPolicySpec(Model):
    network: Literal["none", "restricted", "internet"] = "restricted"
    """none: no traffic, not even the router's. restricted: the router in, and what is listed. internet: also out to public addresses."""
    allow_to: _Peers = ()
    """What the sandbox may connect to."""
    allow_from: _Peers = ()
    """What may connect to it, besides the router. A peer that lists sandboxd's ports can run commands."""
    dns: bool | None = None
    """Whether it may ask the cluster's DNS. By default only with internet. The names of peers resolve without it."""
    accept_network_policies: Annotated[tuple[_NetworkPolicyName, ...], limits(maxItems=64)] = ()
    """Other NetworkPolicies of the namespace that may add to these rules. Any other that would, stops new pods."""
    process: ProcessRules = ProcessRules()
    """Every policy means non-root, seccomp, and no capabilities, escalation, API token or host access. These adjust that."""
    filesystem: _CheckedFilesystemRules | None = None
    """Paths, which sandboxd enforces with Landlock. Unset, the container's own permissions apply."""
    egress: Egress | None = None
    """HTTP rules and credentials. The sandbox can then reach the egress gateway, and nothing else."""
    detection: Detection | None = None
    """Record each program that starts and each connection that is tried, and report or refuse some."""
    idle: CheckedIdleRules | None = None
    """Freeze, suspend, archive and delete it as it goes unused. A request through the router wakes it."""

    @property
    def may_use_dns(self) -> bool:
        return self.network == "internet" if self.dns is None else self.dns

    @property
    def calls_peers(self) -> bool:
        """Whether it may call another sandbox, whose name `sandbox-dns` resolves."""
        return any(peer.sandbox or peer.policy for peer in self.allow_to)


CheckedPolicySpec: TypeAlias = Annotated[
    SandboxPolicySpec,
    validation(
        "self.network != 'none' || (self.?allowTo.orValue([]).size() == 0"
        " && self.?allowFrom.orValue([]).size() == 0 && !self.?dns.orValue(false))",
        "none allows nothing, so it cannot go with allowTo, allowFrom or dns; use restricted",
        ".network",
    ),
    validation(
        "!has(self.egress) || (self.network == 'restricted' && self.?allowTo.orValue([]).size() == 0"
        " && !self.?dns.orValue(false))",
        "the gateway must be the only way out: use network restricted, with no allowTo or dns",
        ".egress",
    ),
    validation(
        "self.network != 'none' || !has(self.idle)",
        "with network none there is no traffic to tell idleness by; use restricted",
        ".idle",
    ),
    validation(
        "self.network != 'none' || !has(self.detection)",
        "with network none the record could not leave; use restricted",
        ".detection",
    ),
]


class SandboxPolicy(
    Resource,
    group=OUR_GROUP,
    version="v1alpha1",
    zero_defaults=False,
    short_names=("sbxp",),
    columns=(
        Column("Network", ".spec.network"),
        Column("Egress", ".spec.egress.mode"),
        READY_COLUMN,
        REASON_COLUMN,
        AGE_COLUMN,
        Column("Credentials", ".status.conditions[?(@.type=='Credentials')].message", wide=True),
        MESSAGE_COLUMN,
    ),
    rules=(
        {
            "rule": "size(self.metadata.name) < 64",
            "message": "metadata.name becomes a label, so it has at most 63 characters",
        },
    ),
):
    """What confines the sandboxes that name it: their network, their processes and their files."""

    spec: CheckedPolicySpec
    """The rules."""
    status: Status = Status()
    """The observed state. Conditions: Ready and, from the egress gateway, Gateway and Credentials."""


def policy_named_by(obj: Resource) -> str | None:
    """Wherever it was written: to overlook it would run the pod unconfined."""
    return marked_with(obj, POLICY)


def marked_with(obj: Resource, key: str) -> str | None:
    """The value of a label or annotation, on the object or on its pod template."""
    places = [obj.labels, obj.annotations]
    if pod := getattr(getattr(obj, "spec", None), "pod_template", None):
        places += [pod.metadata.labels, pod.metadata.annotations]
    for place in places:
        if key in place:
            return place[key]
    return None


def first_written(obj: Resource) -> datetime:
    """When it was created, or else what the controller copied it from."""
    try:
        return min(obj.created, datetime.fromisoformat(obj.annotations[SOURCE_CREATED_AT]))
    except (KeyError, TypeError, ValueError):
        return obj.created
