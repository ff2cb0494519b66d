"""Structured logs, for commands to set up. The libraries only ever call structlog."""

import logging
import sys
from typing import TextIO

import structlog
from structlog.typing import Processor


class _Forwarder(logging.Handler):
    """For what asyncio and other libraries log, which would come out as bare text."""

    def emit(self, record: logging.LogRecord) -> None:
        level = min(logging.CRITICAL, record.levelno // 10 * 10)
        structlog.get_logger().log(
            level, record.getMessage(), logger=record.name, exc_info=record.exc_info
        )


def configure_logging(
    level: int = logging.INFO, *, json: bool = True, stream: TextIO | None = None
) -> None:
    """Have structlog write JSON or console lines to stderr. An `Operator` does this for you."""
    stream = stream or sys.stderr
    processors: list[Processor] = [
        structlog.processors.add_log_level,
        structlog.processors.TimeStamper(fmt="iso", key="ts" if json else "timestamp"),
        structlog.processors.format_exc_info,
    ]
    if json:
        processors += [
            structlog.processors.EventRenamer("msg"),
            structlog.processors.JSONRenderer(),
        ]
    else:
        plain = structlog.dev.plain_traceback
        processors.append(structlog.dev.ConsoleRenderer(colors=False, exception_formatter=plain))
    logging.lastResort = _Forwarder(logging.WARNING)
    structlog.configure(
        processors=processors,
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=structlog.WriteLoggerFactory(stream),
    )
