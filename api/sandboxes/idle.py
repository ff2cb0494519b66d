"""A policy's `idle`: what becomes of a sandbox that nobody uses."""

import re
from typing import Annotated, TypeAlias

from msgspec import Meta

from api.crd.markers import limits, validation
from api.model import Model

_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600, "d": 86400}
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
    return int(span[:-1]) * _UNIT_SECONDS[span[-1]] if re.fullmatch(_SPAN, span) else None


class IdleRules(Model):
    suspend_after: Span
    """When it loses its pod, as in 10m. All three times count from its last activity."""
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


def _not_before(later: str, earlier: str) -> Meta:
    def seconds(field: str) -> str:
        end = f"size(self.{field}) - 1"
        unit = f"{_UNIT_SECONDS}[self.{field}.substring({end})]"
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
    _not_before("archiveAfter", "suspendAfter"),
    _not_before("deleteAfter", "suspendAfter"),
    _not_before("deleteAfter", "archiveAfter"),
    validation(
        "!self.?keepArchive.orValue(false) || has(self.archiveAfter)",
        "there is no archive to keep without archiveAfter",
        ".keepArchive",
    ),
]
