"""This process's standard streams, as a remote command needs them."""

import asyncio
import concurrent.futures
import contextlib
import os
import select
import termios
import threading
import tty
from collections.abc import AsyncIterator, Iterator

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
        termios.tcsetattr(STDIN, termios.TCSADRAIN, before)


async def standard_input() -> AsyncIterator[bytes]:
    """Read in a thread: the loop cannot wait on a file, and must not unblock a shared terminal."""
    loop, chunks = asyncio.get_running_loop(), asyncio.Queue[bytes](maxsize=1)

    def read() -> None:
        with contextlib.suppress(RuntimeError, concurrent.futures.CancelledError):  # we are done
            chunk = b"?"
            while chunk:
                chunk = _read_some()
                asyncio.run_coroutine_threadsafe(chunks.put(chunk), loop).result()

    threading.Thread(target=read, daemon=True).start()
    while chunk := await chunks.get():
        yield chunk


def write_all(descriptor: int, data: bytes) -> None:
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
