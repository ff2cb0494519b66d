"""A policy's `idle`: what becomes of a sandbox that nobody uses."""

import re
from typing import Annotated, Literal, TypeAlias

from msgspec import Meta

from api.crd.markers import limits, validation
from api.model import Model
from api.sandboxes.egress import Port

UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
_SPAN = "^[1-9][0-9]{0,4}[smhd]$"

Span: TypeAlias = Annotated[
    str,
    limits(maxLength=32),
    validation(
        f"self.matches('{_SPAN}')",
        "must be a whole number from 1 to 99999 and one unit, such as 30s, 90m, 12h or 7d",
    ),
]


def seconds_in(span: str) -> int | None:
    """None unless it is a span such as 90m."""
    return int(span[:-1]) * UNIT_SECONDS[span[-1]] if re.fullmatch(_SPAN, span) else None


class IgnoredRequest(Model):
    """Requests through the router that are not activity, such as health checks."""

    path: Annotated[str, limits(maxLength=256, pattern=r"^/[^?*\s]*[*]?$")]
    """Without the query. A * at the end stands for any rest."""
    port: Port | None = None
    """By default any."""
    method: Literal["GET", "HEAD", "POST", "PUT", "OPTIONS"] | None = None
    """By default any."""
    status: Annotated[int, Meta(ge=200, le=599)] = 200
    """What the router responds with while the sandbox is frozen or has no pod."""

    def matches(self, method: str, port: int, path: str) -> bool:
        path, stem = path.partition("?")[0], self.path.removesuffix("*")
        on_path = path == stem or (stem != self.path and path.startswith(stem))
        return on_path and self.port in (None, port) and self.method in (None, method)


class IdleRules(Model):
    freeze_after: Span | None = None
    """When its processes stop where they are, as in 1m. Each time counts from its last use."""
    suspend_after: Span | None = None
    """When it loses its pod, as in 10m; by default never."""
    archive_after: Span | None = None
    """When its volumes move to the namespace's object storage; by default never."""
    delete_after: Span | None = None
    """When it is deleted, with its claim or short form; by default never."""
    keep_archive: bool = False
    """Leave the archive in storage when an archived sandbox is deleted."""
    wait_for_jobs: bool = True
    """False suspends it even if background jobs run, or it cannot say whether it is in use."""
    discard_files: bool = False
    """Suspend it even if no volume holds its workspace, whose files are then lost."""
    freeze_jobs: bool = False
    """Freeze it even if background jobs run. They then make no progress until its next use."""
    ignore_requests: Annotated[tuple[IgnoredRequest, ...], limits(maxItems=16)] = ()
    """Requests that neither keep it up nor wake it."""


def _not_before(later: str, earlier: str) -> Meta:
    def seconds(field: str) -> str:
        end = f"size(self.{field}) - 1"
        unit = f"{UNIT_SECONDS}[self.{field}.substring({end})]"
        return f"int(self.{field}.substring(0, {end})) * {unit}"

    comparable = " && ".join(
        f"has(self.{field}) && self.{field}.matches('{_SPAN}')" for field in (later, earlier)
    )
    return validation(
        f"!({comparable}) || {seconds(later)} >= {seconds(earlier)}",
        f"cannot be less than {earlier}: both count from the last activity",
        f".{later}",
    )


CheckedIdleRules: TypeAlias = Annotated[
    IdleRules,
    validation(
        "has(self.suspendAfter)"
        " || (has(self.freezeAfter) && !has(self.archiveAfter) && !has(self.deleteAfter))",
        "is required, unless freezeAfter is the only time",
        ".suspendAfter",
    ),
    validation(
        "!self.?freezeJobs.orValue(false) || has(self.freezeAfter)",
        "nothing is frozen without freezeAfter",
        ".freezeJobs",
    ),
    _not_before("suspendAfter", "freezeAfter"),
    _not_before("archiveAfter", "suspendAfter"),
    _not_before("deleteAfter", "suspendAfter"),
    _not_before("deleteAfter", "archiveAfter"),
    validation(
        "!self.?keepArchive.orValue(false) || has(self.archiveAfter)",
        "there is no archive to keep without archiveAfter",
        ".keepArchive",
    ),
]
