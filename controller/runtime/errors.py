"""The one way from a failed reconcile to what its object's user sees: a condition and an event."""

import contextlib
from collections.abc import Awaitable, Callable, Iterator
from typing import TYPE_CHECKING, TypeAlias

from api.conditions import Condition
from api.errors import (
    AlreadyExists,
    ApiError,
    Conflict,
    Forbidden,
    Invalid,
    NamespaceTerminating,
    NotFound,
)
from api.resource import R, Resource

if TYPE_CHECKING:
    from controller.runtime.context import Context

# The reconcile lost a race. That is routine: it runs again, and nothing is reported.
STALE_CACHE = (AlreadyExists, Conflict, NotFound)

ErrorHandler: TypeAlias = Callable[[R, "ReconcileError", "Context"], Awaitable[None]]


class ReconcileError(Exception):
    """A failure that the object's user should see. Raise one of the three subclasses."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason

    def condition(self, type_: str = "Ready") -> Condition:
        """A False condition with its reason and message."""
        return Condition.false(type_, self.reason, str(self))

    async def report(self, obj: R, on_error: ErrorHandler[R] | None, ctx: "Context") -> None:
        if on_error:
            await on_error(obj, self, ctx)
        # A recheck that finds what the status already says is no news.
        rechecked = isinstance(self, WaitingError) and on_error and ctx.latest(obj) is obj
        if not rechecked:
            ctx.warn(obj, self.reason, str(self))


class RetryError(ReconcileError):
    """It may work next time. The reconcile runs again with backoff."""


class TerminalError(ReconcileError):
    """Retrying will not help. Only a later change runs the reconciler again."""


class WaitingError(ReconcileError):
    """The object waits for someone else to act, which is no fault of the controller's.

    The reconcile runs again at the next change, and after `recheck_seconds` at the latest.
    """

    def __init__(self, reason: str, message: str, recheck_seconds: float = 60.0) -> None:
        super().__init__(reason, message)
        self.recheck_seconds = recheck_seconds


@contextlib.contextmanager
def reported_as(
    reason: str,
    prefix: str = "",
    *,
    retry: tuple[type[ApiError], ...] = (Forbidden, Invalid),
    terminal: tuple[type[ApiError], ...] = (),
) -> Iterator[None]:
    """Around a write: turn the API server's refusal into a RetryError or a TerminalError.

    A lost race and a terminating namespace pass through, because no user need act on them.
    """
    try:
        yield
    except (*STALE_CACHE, NamespaceTerminating):
        raise
    except terminal as error:
        raise TerminalError(reason, prefix + error.message) from None
    except retry as error:
        raise RetryError(reason, prefix + error.message) from None


@contextlib.contextmanager
def ungrouped() -> Iterator[None]:
    """An error counts the same from inside a TaskGroup. Of several, the soonest retry decides."""
    try:
        yield
    except ExceptionGroup as group:
        raise min(_leaves(group), key=_delay_rank) from group


def _leaves(error: Exception) -> list[Exception]:
    if not isinstance(error, ExceptionGroup):
        return [error]
    return [leaf for each in error.exceptions for leaf in _leaves(each)]


def _delay_rank(error: Exception) -> int:
    kinds = (RetryError, WaitingError, TerminalError)
    return next((rank for rank, kind in enumerate(kinds, 1) if isinstance(error, kind)), 0)


async def report_not_ready(obj: Resource, error: ReconcileError, ctx: "Context") -> None:
    """For `Controller(on_error=...)`: set Ready to False, with the error's reason and message."""
    await ctx.set_condition(obj, error.condition())
