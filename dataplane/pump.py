"""Moves a stream of bytes between two descriptors, for copies of whole workspaces."""

import asyncio
import os
from collections.abc import Callable

CHUNK_BYTES = 512 * 1024


async def pump(source: int, target: int, stall_seconds: float) -> int:
    """Returns how many bytes it moved. Raises OSError, which is TimeoutError after a stall.

    Neither descriptor may block. It does without splice(2), which some of gVisor's sockets refuse.
    """
    loop, buffer, total = asyncio.get_running_loop(), memoryview(bytearray(CHUNK_BYTES)), 0
    while True:
        await _until_ready(source, loop.add_reader, loop.remove_reader, stall_seconds)
        try:
            if not (rest := buffer[: os.readv(source, [buffer])]):
                return total
        except BlockingIOError:
            continue
        total += len(rest)
        while rest:
            try:
                rest = rest[os.write(target, rest) :]
            except BlockingIOError:
                await _until_ready(target, loop.add_writer, loop.remove_writer, stall_seconds)


async def _until_ready(
    descriptor: int, watch: Callable[..., object], unwatch: Callable[[int], object], seconds: float
) -> None:
    watch(descriptor, (ready := asyncio.Event()).set)
    try:
        async with asyncio.timeout(seconds):
            await ready.wait()
    finally:
        unwatch(descriptor)
