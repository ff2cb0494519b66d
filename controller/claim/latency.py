"""When each claim was first seen and first Ready, kept in memory until it is written down."""

from dataclasses import dataclass
from datetime import datetime

from api import Sandbox, SandboxClaim
from api.clock import micro_time
from api.mergepatch import changes, pruned
from api.model import Json
from api.sandboxes import names
from controller import Cache, Manager, compat
from controller.settings import Settings
from informers import Change


@dataclass
class Startup:
    """A claim's state, until it carries these times as annotations."""

    seen: datetime
    ready: datetime | None = None
    counted: bool = False  # by the latency metrics


def time_startups(manager: Manager) -> None:
    """From the informer, because a reconcile may begin much later."""
    state = manager.cache.state

    def observe(change: Change[SandboxClaim]) -> None:
        old, new = change.old, change.new
        if new and names.FIRST_READY_AT in new.annotations:
            state.pop(new, Startup)
        elif new:
            startup = state.of(new, Startup, now := manager.clock.now())
            if old and new.ready and not old.ready and startup.ready is None:
                startup.ready = now

    manager.cache.track(SandboxClaim).subscribe(observe)


def annotations_patch(
    claim: SandboxClaim, sandbox: Sandbox, cache: Cache, settings: Settings
) -> Json:
    """The one metadata patch that a claim gets, after it is Ready."""
    wanted = {names.SANDBOX_NAME: sandbox.name if sandbox.launch_type == "warm" else None}
    if startup := cache.state.find(claim, Startup):
        wanted[names.FIRST_READY_AT] = micro_time(startup.ready) if startup.ready else "unknown"
        if settings.claim_observability_annotations:
            observed = claim.annotations.get(names.FIRST_OBSERVED_AT)
            wanted[names.FIRST_OBSERVED_AT] = observed or micro_time(startup.seen)
            wanted[names.TRACE_CONTEXT] = settings.tracer.context_for(claim)
    metadata = {
        "annotations": changes(claim.annotations, wanted),
        "labels": changes(claim.labels, compat.OBSOLETE_CLAIM_LABELS),
    }
    return pruned({"metadata": metadata})
