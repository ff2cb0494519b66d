"""Calls to functions that users supply. Whatever they raise is logged, and stops nothing."""

import asyncio
import contextlib
import traceback

import structlog

# A plain function is never cancelled, so a CancelledError from one is its own failure.
FAILURES = (Exception, SystemExit, asyncio.CancelledError)


def log_failure(message: str, **about: object) -> None:
    """Call it in an `except FAILURES` block."""
    # As text: structlog's default renderer would print locals, secrets and all.
    with contextlib.suppress(Exception):  # the log's processors are a user's functions too
        structlog.get_logger().error(message, **about, exception=traceback.format_exc())
