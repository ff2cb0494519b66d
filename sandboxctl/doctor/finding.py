"""The outcome of one check."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Literal["ok", "note", "failed", "unknown"]
    """A note is about something optional."""
    detail: str
    remedy: str = ""
