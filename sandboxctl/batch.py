"""Many claims at once: create them, follow them with one watch, and show the progress."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from api import SandboxClaim, Selector, SetupError
from controller.process.program import first_cause
from informers import Change, InformerFactory, Scope
from sandboxctl.connection import Session
from sandboxctl.wait import failure_of, is_decided

T = TypeVar("T")

_AT_ONCE = 16
_LINES_OF_PROGRESS = 10


async def for_each(items: Iterable[T], act: Callable[[T], Awaitable[object]]) -> None:
    """Several at once. After a failure it starts no more, lets the others end, and raises."""
    left, errors = iter(items), list[Exception]()

    async def work() -> None:
        try:
            while not errors and (item := next(left, None)) is not None:
                await act(item)
        except Exception as error:
            errors.append(error)

    await asyncio.gather(*(work() for _ in range(_AT_ONCE)))
    if errors:
        raise errors[0]


async def until_served(
    session: Session, selector: Selector, create: Awaitable[None], count: int, seconds: float
) -> list[SandboxClaim]:
    """Raises SetupError once one has failed, or when none has turned Ready for `seconds`."""
    factory = InformerFactory(session.client)
    claims = factory.informer(SandboxClaim, Scope(session.namespace, selector))
    changes: asyncio.Queue[Change[SandboxClaim]] = asyncio.Queue()
    claims.subscribe(changes.put_nowait)
    try:
        async with asyncio.TaskGroup() as tasks:
            watching = tasks.create_task(factory.run())
            counting = tasks.create_task(_count_ready(changes, count, seconds))
            await create
            ready = await counting
            watching.cancel()
    except ExceptionGroup as group:
        raise first_cause(group) from None
    return ready


async def _count_ready(
    changes: asyncio.Queue[Change[SandboxClaim]], count: int, seconds: float
) -> list[SandboxClaim]:
    ready: dict[str, SandboxClaim] = {}
    loop = asyncio.get_running_loop()
    with contextlib.suppress(TimeoutError), _progress(count) as advance:
        async with asyncio.timeout(seconds) as stalled:
            while len(ready) < count:
                claim = (change := await changes.get()).versions[-1]
                if claim.name in ready or (change.new and not is_decided(claim, 0)):
                    continue
                if not claim.ready:
                    deleted = f"claim/{claim.name} was deleted before it was ready"
                    raise SetupError(failure_of(claim) if change.new else deleted, "")
                ready[claim.name] = claim
                advance(len(ready))
                stalled.reschedule(loop.time() + seconds)
            return [*ready.values()]
    raise SetupError(
        f"{len(ready)} of {count} claims are ready, and no more after {seconds:g} s", ""
    )


@contextlib.contextmanager
def _progress(count: int) -> Iterator[Callable[[int], None]]:
    """On stderr: a bar for a terminal, and a few lines for a log."""

    def print_line(done: int) -> None:
        if done * _LINES_OF_PROGRESS // count > (done - 1) * _LINES_OF_PROGRESS // count:
            click.echo(f"{done} of {count} ready", err=True)

    if not (console := Console(stderr=True)).is_terminal:
        yield print_line
        return
    columns = (BarColumn(), MofNCompleteColumn(), "ready", TimeElapsedColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("", total=count)
        yield lambda done: bar.update(task, completed=done)
