"""The outcome of a check, and how several checks run."""

from collections.abc import AsyncIterator, Mapping
from dataclasses import dataclass
from typing import Literal, TypeAlias

from api import ApiError, SetupError

Verdict: TypeAlias = Literal["ok", "note", "failed", "unknown"]


@dataclass(frozen=True)
class Finding:
    check: str
    verdict: Verdict
    """A note is about something optional."""
    detail: str
    remedy: str = ""


Checks: TypeAlias = Mapping[str, AsyncIterator[Finding]]


async def run_checks(checks: Checks) -> AsyncIterator[Finding]:
    """A check that cannot be made does not stop the others."""
    for title, check in checks.items():
        try:
            async for finding in check:
                yield finding
        except SetupError as error:
            yield Finding(title, "unknown", error.cause, error.remedy)
        except ApiError as error:
            yield Finding(title, "unknown", f"could not be checked: {error}")
