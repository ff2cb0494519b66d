"""This process's standard streams, as a remote command needs them."""

import asyncio
import concurrent.futures
import contextlib
import os
import select
import termios
import threading
import tty
from collections.abc import AsyncIterator, Callable, Iterator
from typing import TypeVar

from api import SetupError

T = TypeVar("T")

STDIN, STDOUT, STDERR = 0, 1, 2

_CHUNK_BYTES = 256 * 1024


@contextlib.contextmanager
def raw_terminal() -> Iterator[None]:
    """Every key, Ctrl-C too, then goes to the other side."""
    before = termios.tcgetattr(STDIN)
    tty.setraw(STDIN, termios.TCSANOW)
    try:
        yield
    finally:
        with contextlib.suppress(termios.error):  # its window has been closed
            termios.tcsetattr(STDIN, termios.TCSADRAIN, before)


async def standard_input() -> AsyncIterator[bytes]:
    while chunk := await _aside(_read_some):
        yield chunk


async def write_all(descriptor: int, data: bytes) -> None:
    """Raises BrokenPipeError once nobody reads."""
    try:
        await _aside(lambda: _write_all(descriptor, data))
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SetupError(
            f"cannot write the output: {error.strerror}", "Send it elsewhere."
        ) from None


async def _aside(blocking: Callable[[], T]) -> T:
    """In a thread that exit does not wait for. A shared stream must not be made non-blocking."""
    result = concurrent.futures.Future[T]()
    result.set_running_or_notify_cancel()

    def work() -> None:
        try:
            result.set_result(blocking())
        except OSError as error:
            result.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return await asyncio.wrap_future(result)


def _write_all(descriptor: int, data: bytes) -> None:
    while data:
        select.select([], [descriptor], [])
        with contextlib.suppress(BlockingIOError):
            data = data[os.write(descriptor, data) :]


def _read_some() -> bytes:
    try:
        select.select([STDIN], [], [])
        return os.read(STDIN, _CHUNK_BYTES)
    except OSError:
        return b""
