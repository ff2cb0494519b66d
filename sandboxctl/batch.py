"""Many claims at once: create them, follow them with one watch, and show the progress."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Iterable, Iterator
from typing import TypeVar

import click
from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn

from api import SandboxClaim, Selector, SetupError
from api.client.client import collection_path
from api.clock import micro_time, utc_now
from api.sandboxes import names
from api.selectors import is_object_name, label_value_fault
from controller.process.program import first_cause
from informers import Change, InformerFactory, Scope
from sandboxctl.claiming import create_new
from sandboxctl.connection import Session
from sandboxctl.output import emit
from sandboxctl.wait import failure_of, is_decided

T = TypeVar("T")

_AT_ONCE = 16
_LINES_OF_PROGRESS = 10


async def claim_batch(
    session: Session, model: SandboxClaim, count: int, timeout: float | None, output: str | None
) -> None:
    """Copies of `model`. With no `timeout`, it does not wait for them."""
    batch, client = model.name, session.client
    if label_value_fault(batch) or not is_object_name(batch):
        raise click.UsageError("A batch's --name has up to 63 of a-z, 0-9, dashes and dots.")
    if await batch_called(session, batch):
        raise SetupError(f"the batch {batch} exists already", "Choose another --name.")
    selector = Selector.of({names.BATCH: batch})

    async def create(number: int) -> None:
        metadata = model.metadata.replace(
            name=f"{batch}-{number}",
            labels={**model.labels, names.BATCH: batch},
            annotations={**model.annotations, names.CLIENT_REQUESTED_AT: micro_time(utc_now())},
        )
        await create_new(session, model.replace(metadata=metadata))

    # First, so that it is there after an interrupt.
    hint = f"Release the batch with `sandboxctl release -n {session.namespace} -l {selector}`."
    click.echo(hint, err=True)
    creating = for_each(range(1, count + 1), create)
    try:
        await (_until_served(session, selector, creating, count, timeout) if timeout else creating)
    except SetupError as error:
        seen = f"See the batch with `sandboxctl status -n {session.namespace} -l {selector}`."
        raise SetupError(error.cause, error.remedy or seen) from None
    if output is None:
        click.echo(f"{count} claims of batch {batch} {'are ready' if timeout else 'created'}")
        return
    path = collection_path(model.info, session.namespace)
    items = (await client.request("GET", path, params={"labelSelector": str(selector)}))["items"]
    for item in items:
        item["metadata"].pop("managedFields", None)
    emit({"apiVersion": "v1", "kind": "List", "items": items}, output)


async def batch_called(session: Session, name: str) -> Selector | None:
    if label_value_fault(name):
        return None
    selector = Selector.of({names.BATCH: name})
    return (
        selector if await session.client.list(SandboxClaim, session.namespace, selector) else None
    )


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


async def _until_served(
    session: Session, selector: Selector, create: Awaitable[None], count: int, seconds: float
) -> None:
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
            await counting
            watching.cancel()
    except ExceptionGroup as group:
        raise first_cause(group) from None


async def _count_ready(
    changes: asyncio.Queue[Change[SandboxClaim]], count: int, seconds: float
) -> None:
    ready: set[str] = set()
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
                ready.add(claim.name)
                advance(len(ready))
                stalled.reschedule(loop.time() + seconds)
            return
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
