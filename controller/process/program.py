"""The entry point of every program: the command line, logs, the event loop, signals, exit codes."""

import abc
import asyncio
import contextlib
import gc
import platform
import resource
import signal
import sys
from collections.abc import Callable, Coroutine, Sequence
from typing import Any

from api.encoding import use_utf8
from api.errors import SetupError
from api.version import VERSION, revision
from controller.process.flags import CommandLine, FlagTable, UsageError, boolean

_ALLOCATIONS_BETWEEN_COLLECTIONS = 10_000
_FULL_COLLECTION_SECONDS = 120


class FatalError(Exception):
    """The program cannot start or go on. It prints the message as one line, and exits 1."""


class Service(abc.ABC):
    """What a long-running program runs on the event loop. SIGTERM and SIGINT call `stop`."""

    def __init__(self) -> None:
        self.stopping = asyncio.Event()

    @abc.abstractmethod
    async def run(self) -> int | None:
        """Run until stopped, and return the exit code. None means 0."""

    def stop(self) -> None:
        self.stopping.set()

    async def unless_stopped(self, step: Coroutine[Any, Any, object]) -> bool:
        """Run `step`, but cancel it if the service is stopped. Return whether to go on."""
        tasks = [asyncio.create_task(step), asyncio.create_task(self.stopping.wait())]
        try:
            done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
            for task in done:
                task.result()
        finally:
            for task in tasks:
                task.cancel()
        return not self.stopping.is_set()


def run_program(
    flags: FlagTable,
    start: Callable[[CommandLine], Service | int],
    arguments: Sequence[str] | None = None,
    *,
    minimal: bool = False,
    version: str = "",
) -> int:
    """Return the exit code: 0 once stopped, 1 if it cannot start or go on, and 2 for bad usage.

    `start` returns the Service to run. A one-off job does its work there, and returns its code.

    A `minimal` program has no structured logs and runs on asyncio's own loop. sandboxd needs
    that: its image lacks both libraries, uvloop keeps SIGCHLD for itself, and the commands that
    it runs would inherit a raised limit on open files.
    """
    use_utf8()
    # As process 1 of a container, it would ignore a SIGTERM that has no handler.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        command_line = flags.parse(sys.argv[1:] if arguments is None else arguments)
        if command_line.asks_for_help:
            print(flags.help())
            return 0
        if boolean(command_line.given.get("version", "false")):
            print(f"{flags.program}, version {version or f'v{VERSION} (revision: {revision()})'}")
            print(f"  agent-sandbox-py on Python {platform.python_version()}, {platform.machine()}")
            return 0
        new_loop = None if minimal else _set_up_server()
        if isinstance(started := start(command_line), int):
            return started
        with asyncio.Runner(loop_factory=new_loop) as runner:
            return runner.run(_run_service(started))
    except UsageError as error:
        print(f"{flags.program}: {error}. See --help.", file=sys.stderr)
        return 2
    except (FatalError, SetupError) as error:
        print(f"{flags.program}: {error}", file=sys.stderr)
        return 1
    finally:
        signal.signal(signal.SIGTERM, handler)


def collect_garbage_seldom() -> None:
    """Cached objects hold no cycles, and searching them all for some would stall the loop."""
    gc.set_threshold(_ALLOCATIONS_BETWEEN_COLLECTIONS)


async def collect_cycles(is_idle: Callable[[], bool]) -> None:
    """Until cancelled. Python itself would wait for hours, since a steady state adds no objects.

    A failed reconcile and a broken connection each leave a cycle, through the error's traceback.
    """
    while True:
        await asyncio.sleep(_FULL_COLLECTION_SECONDS)
        for _ in range(_FULL_COLLECTION_SECONDS):
            if is_idle():
                break
            await asyncio.sleep(1)
        gc.collect()


def first_cause(error: Exception) -> Exception:
    """Unwrap an error, since callers catch SetupError, not the task groups that it came through."""
    while isinstance(error, ExceptionGroup):
        error = error.exceptions[0]
    return error


def _set_up_server() -> Callable[[], asyncio.AbstractEventLoop]:
    import uvloop

    from controller.process.logs import configure_logging

    configure_logging()
    _, limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with contextlib.suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (limit, limit))
    return uvloop.new_event_loop


async def _run_service(service: Service) -> int:
    for number in (signal.SIGINT, signal.SIGTERM):
        asyncio.get_running_loop().add_signal_handler(number, service.stop)
    gc.freeze()  # or each full collection would search all the modules, in the middle of a request
    return await service.run() or 0
