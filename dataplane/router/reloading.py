"""Keys and certificates that follow their files, so that rotation needs no restart."""

import time
from collections.abc import Callable
from typing import Generic, TypeVar

import structlog

from api import SetupError

T = TypeVar("T")

_REREAD_SECONDS = 2


class Reloading(Generic[T]):
    """`load` raises SetupError: at the start that stops the process."""

    def __init__(self, load: Callable[[], T]) -> None:
        self._load = load
        self._value: T | None = load()
        self._read_at = time.monotonic()

    def current(self) -> T | None:
        """None while the files are bad. The old value may be the one that was revoked."""
        if time.monotonic() - self._read_at > _REREAD_SECONDS:
            self._read_at = time.monotonic()
            try:
                self._value = self._load()
            except SetupError as error:
                self._value = None
                structlog.get_logger().error("refusing callers", error=str(error))
        return self._value
