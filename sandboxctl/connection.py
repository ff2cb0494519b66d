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

_OPTIONS = {
    "kubeconfig": (["--kubeconfig"], "The kubeconfig; else $KUBECONFIG or ~/.kube/config."),
    "context": (["--context"], "The kubeconfig context to use."),
    "namespace": (["-n", "--namespace"], "The namespace."),
}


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
        return cls(**{name: invocation.params.get(name) or before.get(name) for name in _OPTIONS})

    @contextlib.asynccontextmanager
    async def connect(self, *kinds: type[Resource]) -> AsyncIterator[Session]:
        async with Client(Credentials(self.kubeconfig, self.context), timeout=30) as client:
            await check_connection(client)
            await check_kinds(client, kinds, MISSING_CRD_REMEDY)
            try:
                yield Session(
                    client, self.namespace or (await client.credentials.current()).namespace
                )
            except Forbidden as error:
                raise SetupError(error.message, "Ask the cluster's administrator.") from None


def cluster_options(command: Callable[..., object]) -> Callable[..., object]:
    """Adds the three flags, and passes them to the command as one Target."""

    @functools.wraps(command)
    def with_target(**arguments: Any) -> object:
        own = {name: value for name, value in arguments.items() if name not in _OPTIONS}
        return command(Target.of(click.get_current_context()), **own)

    decorated: Callable[..., object] = with_target
    for name, (flags, meaning) in reversed(_OPTIONS.items()):
        check = _check_namespace if name == "namespace" else None
        decorated = click.option(*flags, name, help=meaning, callback=check)(decorated)
    return decorated


def asynchronous(command: Callable[..., Coroutine[Any, Any, None]]) -> Callable[..., None]:
    @functools.wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        uvloop.run(command(*args, **kwargs))

    return run


@contextlib.contextmanager
def interruptible() -> Iterator[None]:
    """Turn the first signal into a cancellation, and ignore the rest so that clean-up ends."""
    with contextlib.suppress(Signalled), ending_on_signals():
        yield


class Signalled(click.exceptions.Exit):
    pass


@contextlib.contextmanager
def ending_on_signals() -> Iterator[None]:
    """Likewise, and then exit as a shell reports that signal."""
    for number in (signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        under_nohup = number == signal.SIGHUP and signal.getsignal(number) == signal.SIG_IGN
        if not under_nohup:
            cancel_on(number, asyncio.current_task())
    try:
        yield
    except asyncio.CancelledError as cancellation:
        raise Signalled(128 + next(iter(cancellation.args), signal.SIGINT)) from None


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
            return sorted(
                n for n in uvloop.run(listed(Target.of(invocation))) if n.startswith(start)
            )
        except (SetupError, ApiError, TimeoutError):
            return []

    return complete


def _check_namespace(_invocation: object, _parameter: object, name: str | None) -> str | None:
    if name and not is_namespace_name(name):
        raise click.BadParameter(f"{name!r} cannot be the name of a namespace.")
    return name
