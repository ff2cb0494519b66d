"""`run`, `exec`, `shell` and `cp`."""

import contextlib
import functools
import os
import secrets
from collections.abc import AsyncIterator, Callable, Sequence
from typing import Any

import click
from yarl import URL

from api import NotFound, Sandbox, SandboxClaim, SandboxWarmPool
from sandboxctl.claiming import claim_spec, create_claim, served_or_withdrawn
from sandboxctl.connection import Target, cluster_command, ending_on_signals, names_of
from sandboxctl.install.manifests import NAMESPACE
from sandboxctl.options import (
    duration_option,
    pair,
    policy_option,
    secret_option,
    served_name,
    timeout_option,
    unicode_text,
)
from sandboxctl.remote.client import Route, SandboxdClient, connect_to
from sandboxctl.remote.copy import Copier
from sandboxctl.remote.execution import STDIN, STDOUT, Execution, Invocation, NotRunnable
from sandboxctl.remote.jobs import Job
from sandboxctl.resolve import resolve_sandbox

_BEST_SHELL = ("/bin/sh", "-c", "if command -v bash >/dev/null; then exec bash; else exec sh; fi")

router_namespace_option = click.option(
    "--router-namespace",
    default=NAMESPACE,
    envvar="SANDBOX_ROUTER_NAMESPACE",
    show_default=True,
    help="Where the router runs.",
)


class _AfterDashes(click.Command):
    """Without the `--`, we would take the command's flags for our own."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.resilient_parsing or set(args) <= {"-h", "--help"}:
            return super().parse_args(ctx, args)
        if "--" in args:
            command = tuple(args[args.index("--") + 1 :])
            rest = super().parse_args(ctx, args)
            if ctx.params["command"] == command:
                return rest
        raise click.UsageError("Put -- before the command.", ctx)


def _router_url(text: str) -> URL:
    url = URL(text)
    if url.scheme not in ("http", "https") or not url.host or url.path_qs != "/" or url.user:
        raise ValueError("expected http://HOST:PORT or https://HOST:PORT.")
    return url


def route_options(command: Callable[..., object]) -> Callable[..., object]:
    """Adds the router's two flags, and passes them to the command as one Route."""

    @functools.wraps(command)
    def with_route(*args: Any, router: URL | None, router_namespace: str, **rest: Any) -> object:
        return command(*args, route=Route(router, router_namespace), **rest)

    url_option = click.option(
        "--router",
        type=_router_url,
        envvar="SANDBOX_ROUTER_URL",
        metavar="URL",
        help="The router's address; by default a port is forwarded, to it or to the sandbox.",
    )
    return url_option(router_namespace_option(with_route))


def _implied(*flags: str) -> Callable[[Callable[..., object]], Callable[..., object]]:
    """People type it from habit, and it is what happens anyway."""
    return click.option(*flags, is_flag=True, hidden=True, expose_value=False)


def _process_options(command: Callable[..., object]) -> Callable[..., object]:
    env = click.option("--env", type=pair, multiple=True, metavar="K=V", help="Add a variable.")
    cwd = click.option(
        "--cwd",
        type=unicode_text,
        default="",
        metavar="DIR",
        help="Start in this folder of the workspace.",
    )
    return env(cwd(command))


def _command_options(function: Callable[..., object]) -> Callable[..., object]:
    command = click.argument("command", nargs=-1, required=True, type=unicode_text)
    tty = click.option("-t", "--tty", is_flag=True, help="Give it a terminal.")
    return command(tty(_implied("-i", "--stdin")(_process_options(function))))


@cluster_command(cls=_AfterDashes)
@click.argument("pool", shell_complete=names_of(SandboxWarmPool))
@_command_options
@duration_option("--ttl", "24h", "When the sandbox goes even if this command was killed.")
@policy_option
@secret_option
@timeout_option
@route_options
async def run(
    target: Target,
    pool: str,
    command: Sequence[str],
    tty: bool,
    env: list[tuple[str, str]],
    cwd: str,
    ttl: float,
    policy: str | None,
    secret: str | None,
    timeout: float,
    route: Route,
) -> None:
    """Run `-- COMMAND` in a fresh sandbox from POOL, and then release it."""
    invocation = Invocation(command, env, cwd, _checked(tty))
    with ending_on_signals():
        async with target.connect(SandboxClaim) as session:
            name = f"run-{secrets.token_hex(4)}"
            claim = await create_claim(session, name, claim_spec(pool, ttl), policy, secret)
            try:
                served = await served_or_withdrawn(session, claim, timeout)
                sandbox = await session.client.get(Sandbox, session.key(served.status.sandbox.name))
                async with connect_to(sandbox, session.client, route) as sandboxd:
                    code = await _execute(sandboxd, invocation)
                raise click.exceptions.Exit(code)
            finally:
                with contextlib.suppress(NotFound):
                    await session.client.delete(claim)


@cluster_command(name="exec", cls=_AfterDashes)
@served_name
@_command_options
@click.option(
    "-d", "--detach", is_flag=True, help="Start it as a background job, and print its ID."
)
@route_options
async def execute(
    target: Target,
    name: str,
    command: Sequence[str],
    tty: bool,
    env: list[tuple[str, str]],
    cwd: str,
    detach: bool,
    route: Route,
) -> None:
    """Run `-- COMMAND` in a claim or sandbox, and exit as it does."""
    if not detach:
        await _execute_in(target, name, route, Invocation(command, env, cwd, _checked(tty)))
    elif tty:
        raise click.UsageError("A background job has no terminal: drop --tty or --detach.")
    else:
        async with connected(target, name, route) as sandboxd:
            asked = {"command": command, "env": dict(env), "cwd": cwd}
            click.echo((await sandboxd.json("POST", "/v1/jobs", Job, json=asked)).id)


@cluster_command()
@served_name
@_process_options
@route_options
async def shell(
    target: Target, name: str, env: list[tuple[str, str]], cwd: str, route: Route
) -> None:
    """Open a shell in a claim or sandbox."""
    at_a_terminal = os.isatty(STDIN) and os.isatty(STDOUT)
    await _execute_in(target, name, route, Invocation(_BEST_SHELL, env, cwd, at_a_terminal))


@cluster_command()
@click.argument("source")
@click.argument("destination")
@_implied("-r", "-R", "--recursive")
@route_options
async def cp(target: Target, source: str, destination: str, route: Route) -> None:
    """Copy a file or a folder. One side is NAME:PATH, in a claim's or sandbox's workspace."""
    if "-" in (source, destination):
        raise click.UsageError("To use a pipe, run `cat` with `sandboxctl exec`.")
    outgoing, incoming = _remote(destination), _remote(source)
    remote = outgoing or incoming
    if remote is None or (outgoing and incoming) or "" in (source, destination):
        raise click.UsageError("One must be NAME:PATH, and the other local: write a:b as ./a:b.")
    async with connected(target, remote[0], route) as sandboxd:
        copier = Copier(sandboxd, warn)
        if outgoing:
            await copier.upload(source, remote[1])
        else:
            await copier.download(remote[1], destination)


@contextlib.asynccontextmanager
async def connected(target: Target, name: str, route: Route) -> AsyncIterator[SandboxdClient]:
    with ending_on_signals():
        async with target.connect(Sandbox) as session:
            sandbox = await resolve_sandbox(session, name)
            async with connect_to(sandbox, session.client, route) as sandboxd:
                yield sandboxd


def warn(text: str) -> None:
    click.echo(f"sandboxctl: {text}", err=True)


async def _execute_in(target: Target, name: str, route: Route, invocation: Invocation) -> None:
    async with connected(target, name, route) as sandboxd:
        code = await _execute(sandboxd, invocation)
    raise click.exceptions.Exit(code)


async def _execute(sandboxd: SandboxdClient, invocation: Invocation) -> int:
    try:
        return await Execution(sandboxd, invocation).run()
    except NotRunnable as error:
        warn(str(error))
        return error.exit_code


def _checked(tty: bool) -> bool:
    if tty and not os.isatty(STDIN):
        raise click.UsageError("--tty needs a terminal as its input.")
    return tty


def _remote(text: str) -> tuple[str, str] | None:
    """As with scp, a local name that has a colon is written ./a:b."""
    name, colon, path = text.partition(":")
    kind, slash, _ = name.partition("/")
    is_name = name and (not slash or kind in ("claim", "sandbox", "sbx"))
    return (name, path) if colon and is_name else None
