"""The cache folder, which several processes may fill at once."""

import asyncio
import fcntl
import os
import shutil
from collections.abc import Awaitable, Callable
from pathlib import Path

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeElapsedColumn

from api.errors import SetupError


def cache_dir() -> Path:
    if chosen := os.environ.get("AGENT_SANDBOX_CACHE"):
        folder = Path(chosen)
    else:
        folder = Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "agent-sandbox-py"
    folder = folder.expanduser().resolve()
    try:
        folder.mkdir(parents=True, exist_ok=True)
        (folder / "CACHEDIR.TAG").write_text("Signature: 8a477f597d28d172789f06886806bc55\n")
    except OSError as error:
        raise SetupError(
            f"cannot write to the cache folder {folder}: {error.strerror}",
            "Set AGENT_SANDBOX_CACHE to a writable one.",
        ) from None
    return folder


async def cached(name: str, build: Callable[[Path], Awaitable[None]]) -> Path:
    """Return the folder `name`, building it once. An interrupted build starts over."""
    folder = cache_dir() / name
    complete = folder / ".complete"
    with (folder.parent / f"{name}.lock").open("w") as lock:
        while not try_lock(lock.fileno()):  # noqa: ASYNC110 - the holder is another process
            await asyncio.sleep(0.2)
        if not complete.exists():
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            await build(folder)
            complete.touch()
    return folder


def try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def progress_bar() -> Progress:
    """For a download. It leaves one line on standard error, in a log as on a terminal."""
    return Progress(
        TextColumn("{task.description}"),
        BarColumn(bar_width=20),
        TaskProgressColumn(),
        TimeElapsedColumn(),
        console=Console(stderr=True),
    )
