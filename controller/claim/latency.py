"""When each claim was first seen and first Ready, kept in memory until it is written down."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from api import SandboxClaim
from api.clock import micro_time, utc_now
from api.mergepatch import changes, pruned
from api.model import Json
from api.sandboxes import names
from controller.settings import Settings
from informers import Change, Informer


@dataclass
class Moments:
    seen: datetime
    ready: datetime | None = None
    timed: bool = False  # the latency metrics have counted it


class Timeline:
    def __init__(self, settings: Settings, claims: Informer[SandboxClaim]) -> None:
        self._settings = settings
        self._moments: dict[str, Moments] = {}
        claims.subscribe(self._observe)

    def moments(self, claim: SandboxClaim) -> Moments | None:
        """None once the claim carries them as annotations."""
        return self._moments.get(claim.uid)

    def patience_ends(self, claim: SandboxClaim) -> datetime:
        """Until then a claim waits for a member that is starting, rather than start cold."""
        moments = self.moments(claim)
        # The server's clock may be ahead of ours.
        start = min(claim.created, moments.seen if moments else utc_now())
        return start + timedelta(seconds=self._settings.warm_candidate_grace_seconds)

    def record(self, claim: SandboxClaim, warm: bool) -> Json:
        """The one metadata patch that a claim gets, after it is Ready."""
        wanted: dict[str, str | None] = {
            names.SANDBOX_NAME: claim.status.sandbox.name if warm else None
        }
        if (moments := self.moments(claim)) is not None:
            wanted[names.FIRST_READY_AT] = micro_time(moments.ready) if moments.ready else "unknown"
            if self._settings.claim_observability_annotations:
                observed = claim.annotations.get(names.FIRST_OBSERVED_AT)
                wanted[names.FIRST_OBSERVED_AT] = observed or micro_time(moments.seen)
                wanted[names.TRACE_CONTEXT] = self._settings.tracer.context_for(claim)
        metadata = {
            "annotations": changes(claim.annotations, wanted),
            "labels": changes(claim.labels, {names.SANDBOX_NAME: None}),  # where it once was kept
        }
        return pruned({"metadata": metadata})

    def _observe(self, change: Change[SandboxClaim]) -> None:
        old, new = change.old, change.new
        if new is None or names.FIRST_READY_AT in new.annotations:
            self._moments.pop(change.versions[0].uid, None)
            return
        moments = self._moments.setdefault(new.uid, Moments(utc_now()))
        if old and new.ready and not old.ready and moments.ready is None:
            moments.ready = utc_now()
