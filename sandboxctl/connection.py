"""kubectl's --kubeconfig, --context and --namespace, and the client that they lead to."""

import asyncio
import contextlib
import functools
import signal
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import click
import uvloop

from api import ApiError, Client, Forbidden, Key, Resource, SetupError
from api.client.credentials import Credentials
from api.selectors import is_namespace_name
from controller.process.preflight import MISSING_CRD_REMEDY, check_connection, check_kinds


def _check_namespace(_invocation: object, _parameter: object, name: str | None) -> str | None:
    if name and not is_namespace_name(name):
        raise click.BadParameter(f"{name!r} cannot be the name of a namespace.")
    return name


CLUSTER_OPTIONS = [
    click.Option(["--kubeconfig"], help="The kubeconfig; else $KUBECONFIG or ~/.kube/config."),
    click.Option(["--context"], help="The kubeconfig context to use."),
    click.Option(["-n", "--namespace"], help="The namespace.", callback=_check_namespace),
]
_FLAGS = ("kubeconfig", "context", "namespace")


class Session(NamedTuple):
    """An open client, and the namespace that the command acts in."""

    client: Client
    namespace: str

    def key(self, name: str) -> Key:
        return Key(self.namespace, name)


@dataclass(frozen=True)
class Target:
    """The cluster and namespace that the flags name. Nothing is read before `connect`."""

    kubeconfig: str | None = None
    context: str | None = None
    namespace: str | None = None

    @classmethod
    def of(cls, invocation: click.Context) -> "Target":
        """As with kubectl, the flags may come before the subcommand or after it."""
        before = invocation.find_root().params
        return cls(**{name: invocation.params.get(name) or before.get(name) for name in _FLAGS})

    @contextlib.asynccontextmanager
    async def connect(self, *kinds: type[Resource]) -> AsyncIterator[Session]:
        async with Client(Credentials(self.kubeconfig, self.context), timeout=30) as client:
            await check_connection(client)
            await check_kinds(client, kinds, MISSING_CRD_REMEDY)
            try:
                namespace = self.namespace or (await client.credentials.current()).namespace
                yield Session(client, namespace)
            except Forbidden as error:
                raise SetupError(error.message, "Ask the cluster's administrator.") from None


def cluster_command(**settings: Any) -> Callable[[Callable[..., Any]], click.Command]:
    """`click.command` for a coroutine. It adds the three flags, and passes them as one Target."""

    def decorate(function: Callable[..., Any]) -> click.Command:
        @functools.wraps(function)
        def run(**arguments: Any) -> None:
            own = {name: value for name, value in arguments.items() if name not in _FLAGS}
            uvloop.run(function(Target.of(click.get_current_context()), **own))

        command: click.Command = click.command(**settings)(run)
        command.params += CLUSTER_OPTIONS
        return command

    return decorate


def asynchronous(command: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        uvloop.run(command(*args, **kwargs))

    return run


@contextlib.contextmanager
def ending_on_signals() -> Iterator[None]:
    """Turn the first signal into a cancellation, and then exit as a shell reports that signal.

    Later signals are ignored, so that clean-up ends.
    """
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            cancel_on(number, asyncio.current_task())
    try:
        yield
    except asyncio.CancelledError as cancellation:
        raise click.exceptions.Exit(128 + next(iter(cancellation.args), signal.SIGINT)) from None


def cancel_on(number: int, task: asyncio.Task[Any] | None) -> None:
    assert task is not None
    task.get_loop().add_signal_handler(number, lambda: task.cancelling() or task.cancel(number))


def names_of(*kinds: type[Resource]) -> Callable[[click.Context, object, str], list[str]]:
    """Shell completion from the cluster. It stays silent about errors."""

    async def listed(target: Target) -> set[str]:
        async with asyncio.timeout(3), target.connect() as (client, namespace):
            return {obj.name for kind in kinds for obj in await client.list(kind, namespace)}

    def complete(invocation: click.Context, _parameter: object, start: str) -> list[str]:
        try:
            found = uvloop.run(listed(Target.of(invocation)))
        except (SetupError, ApiError, TimeoutError):
            return []
        return sorted(name for name in found if name.startswith(start))

    return complete
