"""The tables of `sandboxctl status`. No I/O."""

import contextlib
import sys
from collections.abc import Sequence
from datetime import datetime
from typing import Any, TypeAlias

from rich.console import Console, Group, RenderableType
from rich.filesize import decimal
from rich.table import Table
from rich.text import Text

from api import (
    Key,
    Resource,
    Sandbox,
    SandboxActivity,
    SandboxClaim,
    SandboxSnapshot,
    SandboxTemplate,
    SandboxWarmPool,
    Selector,
    ShortSandbox,
    unpack,
)
from api.sandboxes import names
from api.sandboxes.hibernation import ARCHIVED, IDLE, RESTORING
from api.sandboxes.pool_options import autoscaling_in, fault_in
from api.sandboxes.snapshot import ARCHIVED as ARCHIVED_CONDITION
from api.sandboxes.snapshot import AWAITING
from api.supervision import FROZEN_BY_DETECTION
from controller import Settings, WaitingError
from controller.claim.desired import cold_sandbox
from controller.claim.expiry import deadline_of
from controller.claim.upgrade import is_behind
from dataplane.router.e2b.records import Record, record_of
from sandboxctl.output import printable, short_duration
from sandboxctl.resolve import NICKNAMES

Related: TypeAlias = dict[tuple[type[Resource], Key | None], Any]

_OWNERS: tuple[type[Resource], ...] = (SandboxWarmPool, SandboxClaim, ShortSandbox, Sandbox)
KINDS: tuple[type[Resource], ...] = (*_OWNERS, SandboxActivity, SandboxSnapshot)
# Read only for what they say of the others.
BACKGROUND_KINDS: tuple[type[Resource], ...] = (SandboxTemplate,)

_UNLIMITED_WIDTH = 10_000
_COLOURS = {
    "Ready": "green",
    **dict.fromkeys(("Suspended", "Paused", "Frozen", "Idle", "Archived"), "blue"),
    **dict.fromkeys(("Starting", "Restoring", "Copying", "Terminating"), "yellow"),
}
_PLAIN_STATES = {
    "": "Starting",
    "DependenciesReady": "Ready",
    "SandboxNotReady": "Starting",
    "SandboxSuspended": "Suspended",
    IDLE: "Idle",
    ARCHIVED: "Archived",
    RESTORING: "Restoring",
    AWAITING: "Copying",
}


def chosen_by(selector: Selector, objects: Sequence[Resource]) -> list[Resource]:
    """Those whose labels match, with each one's Sandbox and its activity."""
    uids = {obj.uid for obj in objects if selector.matches(obj.labels)}
    for kind in (Sandbox, SandboxActivity):
        children = (obj for obj in objects if isinstance(obj, kind))
        uids |= {
            obj.uid for obj in children if obj.controller_ref and obj.controller_ref.uid in uids
        }
    return [obj for obj in objects if obj.uid in uids]


def overview(
    objects: Sequence[Resource],
    namespace: str | None,
    now: datetime,
    selector: Selector | None = None,
) -> RenderableType:
    tables: list[RenderableType] = []
    related: Related = {(type(obj), obj.key): obj for obj in objects}
    chosen = chosen_by(selector, objects) if selector else objects
    shown = [obj for obj in chosen if not _is_plumbing(obj, related)]
    for kind in KINDS:
        listed = sorted((obj for obj in shown if type(obj) is kind), key=lambda obj: obj.key)
        rows = [_row(obj, namespace is None, related, now) for obj in listed]
        if rows:
            tables += [Text(), table_of(rows)]
    where = f"namespace {namespace}" if namespace else "any namespace"
    where += f" match {selector}" if selector else ""
    return Group(*tables[1:]) if tables else Text(f"No pools, claims or sandboxes in {where}.")


def _is_plumbing(obj: Resource, related: Related) -> bool:
    sandbox = related.get((Sandbox, obj.key)) if isinstance(obj, SandboxActivity) else obj
    return names.RUNS_IN in obj.annotations or bool(
        sandbox and names.SNAPSHOT_STORE in sandbox.labels
    )


def _snapshot_row(snapshot: SandboxSnapshot, now: datetime) -> dict[str, str]:
    status, said = (
        snapshot.status,
        (snapshot.status.condition(t) for t in ("Ready", ARCHIVED_CONDITION)),
    )
    return {
        "SNAPSHOT": snapshot.name,
        "PHASE": status.phase or "Pending",
        "SANDBOX": snapshot.spec.sandbox,
        "METHOD": status.method or "",
        "SIZE": decimal(status.size_bytes) if status.size_bytes else "",
        "EXPIRES": _expiry(status.expires_at, now),
        "AGE": short_duration(now - snapshot.created),
        "MESSAGE": "; ".join(each.message for each in said if each and each.message),
    }


def _template_of(claim: SandboxClaim, related: Related) -> str:
    """With a mark if `sandboxctl upgrade` would change its Sandbox."""
    if (sandbox := related.get((Sandbox, claim.sandbox_key))) is None:
        return ""
    name = sandbox.template_name
    if (template := related.get((SandboxTemplate, Key(claim.namespace, name)))) is None:
        return str(name)
    # We cannot know which name servers the controller adds, so those are taken to be right.
    servers = unpack(sandbox.spec.pod_template.spec).get("dnsConfig", {}).get("nameservers", ())
    with contextlib.suppress(WaitingError):  # the template no longer allows what the claim asks
        if not is_behind(
            sandbox, cold_sandbox(claim, template, Settings(dns_servers=tuple(servers)))
        ):
            return str(name)
    return f"{name} (behind)"


def wide_console() -> Console:
    return Console(width=None if sys.stdout.isatty() else _UNLIMITED_WIDTH, highlight=False)


def _activity_row(activity: SandboxActivity, now: datetime) -> dict[str, str]:
    status, idle = activity.status, now - activity.spec.active_until
    return {
        "HIBERNATION": activity.name,
        "PHASE": "Held" if status.held and activity.awake else status.state or "",
        "IDLE FOR": ("starts in " if idle.total_seconds() < 0 else "") + short_duration(abs(idle)),
        "LAST WAKE": f"{status.last_wake_ms / 1000:.2f}s" if status.last_wake_ms else "",
        "POD-HOURS SAVED": f"{activity.saved_seconds(now) / 3600:.3f}",
        "ARCHIVE": status.archive,
        "MESSAGE": status.message,
    }


def _state(obj: Sandbox | ShortSandbox | SandboxClaim, related: Related) -> str:
    ready = obj.status.condition("Ready")
    if obj.deleting:
        return "Terminating"
    key = obj.key if isinstance(obj, Sandbox) else obj.sandbox_key
    sandbox = related.get((Sandbox, obj.sandbox_key)) if isinstance(obj, SandboxClaim) else obj
    activity = related.get((SandboxActivity, key))
    claim = related.get((SandboxClaim, sandbox.controller_key(SandboxClaim) if sandbox else None))
    if obj.ready and claim and (record := record_of(claim, Record)) and record.paused:
        return "Paused"
    was_detected = sandbox and sandbox.status.is_true(FROZEN_BY_DETECTION)
    if obj.ready and (was_detected or (activity and activity.status.state == "Frozen")):
        return "Frozen"
    if ready is None or ready.reason != "DependenciesNotReady":
        return _PLAIN_STATES.get(obj.status.reason("Ready"), obj.status.reason("Ready"))
    if sandbox and sandbox.status.reason("PodScheduled") == "Unschedulable":
        return "Unschedulable"
    if '; container "' in ready.message:
        return "Stuck"
    return "Waiting" if "; waiting for" in ready.message else "Starting"


def _row(obj: Resource, with_namespace: bool, related: Related, now: datetime) -> dict[str, str]:
    row = {"NAMESPACE": obj.namespace} if with_namespace else {}
    if isinstance(obj, SandboxActivity):
        return row | _activity_row(obj, now)
    if isinstance(obj, SandboxSnapshot):
        return row | _snapshot_row(obj, now)
    row[NICKNAMES[type(obj)].upper()] = obj.name
    return row | _details(obj, related, now) | {"AGE": short_duration(now - obj.created)}


def _details(obj: Resource, related: Related, now: datetime) -> dict[str, str]:
    if isinstance(obj, SandboxWarmPool):
        ready = f"{obj.status.ready_replicas}/{obj.spec.replicas}"
        return {"READY": ready, "TEMPLATE": obj.template_key.name, "OPTIONS": _options_of(obj)}
    if isinstance(obj, SandboxClaim):
        bound = {
            "POOL": obj.pool_key.name,
            "SANDBOX": obj.status.sandbox.name,
            "TEMPLATE": _template_of(obj, related),
        }
        return {"STATE": _state(obj, related), **bound, "EXPIRES": _expiry(deadline_of(obj), now)}
    if isinstance(obj, ShortSandbox):
        expires = _expiry(obj.spec.shutdown_time, now)
        return {"STATE": _state(obj, related), "RUNTIME": obj.spec.runtime, "EXPIRES": expires}
    assert isinstance(obj, Sandbox)
    owners = (f"{NICKNAMES[k]}/{key.name}" for k in _OWNERS if (key := obj.controller_key(k)))
    return {
        "STATE": _state(obj, related),
        "OWNER": next(owners, ""),
        "IP": ",".join(obj.status.pod_ips),
        "EXPIRES": _expiry(obj.spec.shutdown_time, now),
    }


def _options_of(pool: SandboxWarmPool) -> str:
    if fault_in(pool.annotations):
        return "invalid: see `sandboxctl explain`"
    bounds = autoscaling_in(pool.annotations)
    parts = [f"size {bounds.min_replicas} to {bounds.max_replicas}"] if bounds else []
    for key in (names.DEFAULT_TTL, names.MAX_TTL):
        if key in pool.annotations:
            parts.append(f"{key.partition('/')[2]} {pool.annotations[key].strip()}")
    return ", ".join(parts)


def _expiry(deadline: datetime | None, now: datetime) -> str:
    if deadline is None:
        return ""
    return f"in {short_duration(deadline - now)}" if deadline > now else "expired"


def table_of(rows: list[dict[str, str]]) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for heading in rows[0]:
        table.add_column(heading, overflow="fold")
    for row in rows:
        colour = _COLOURS.get(row.get("STATE", ""), "red")
        table.add_row(
            *(Text(printable(v) or "-", colour if k == "STATE" else "") for k, v in row.items())
        )
    return table
