"""`mcp`: a sandbox as the tools of a coding assistant."""

import asyncio
import contextlib
import importlib.util
import secrets
from collections.abc import AsyncIterator
from dataclasses import dataclass, field

import click

from api import NotFound, Sandbox, SandboxClaim, SandboxWarmPool, SetupError, ShortSandbox
from api.clock import later, micro_time, time_span, utc_now
from sandboxctl.claiming import claim_spec, create_claim, served_or_withdrawn
from sandboxctl.commands.exec import route_options
from sandboxctl.connection import Session, Target, cluster_command, ending_on_signals, names_of
from sandboxctl.options import duration_option, policy_option, secret_option, timeout_option
from sandboxctl.remote.client import Route, SandboxdClient, connect_to
from sandboxctl.resolve import resolve, resolve_sandbox


@cluster_command()
@click.argument("pool", required=False, shell_complete=names_of(SandboxWarmPool))
@click.option("--sandbox", "name", metavar="NAME", help="Use this claim or sandbox, and keep it.")
@duration_option("--ttl", "24h", "How long after its last use it goes, if this command was killed.")
@policy_option
@secret_option
@timeout_option
@route_options
async def mcp(
    target: Target,
    pool: str | None,
    name: str | None,
    ttl: float,
    policy: str | None,
    secret: str | None,
    timeout: float,
    route: Route,
) -> None:
    """Serve MCP on standard input and output. The first tool call claims a sandbox from POOL."""
    if (pool is None) == (name is None) or (name and (policy or secret)):
        raise click.UsageError("Give POOL, or --sandbox alone.")
    if importlib.util.find_spec("mcp") is None:
        raise SetupError("this needs the package mcp", "Run `pip install mcp` where sandboxctl is.")
    from sandboxctl.remote.mcp_tools import serve_tools

    with ending_on_signals():
        async with target.connect(Sandbox) as session:
            await (
                resolve_sandbox(session, name)
                if name
                else resolve(session, pool or "", [SandboxWarmPool])
            )
            own = _OwnSandbox(session, pool or "", ttl, policy, secret, timeout)

            @contextlib.asynccontextmanager
            async def connected() -> AsyncIterator[SandboxdClient]:
                sandbox = await (resolve_sandbox(session, name) if name else own.get())
                async with connect_to(sandbox, session.client, route) as sandboxd:
                    yield sandboxd

            try:
                await serve_tools(connected)
            finally:
                await own.release()


@dataclass
class _OwnSandbox:
    """It is claimed at its first use, since an assistant may never call a tool."""

    session: Session
    pool: str
    ttl: float
    policy: str | None
    secret: str | None
    timeout: float
    claim: SandboxClaim | None = None
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)

    async def get(self) -> Sandbox | ShortSandbox:
        client = self.session.client
        async with self.lock:
            if self.claim is None:
                name, spec = f"mcp-{secrets.token_hex(4)}", claim_spec(self.pool, self.ttl)
                self.claim = await create_claim(self.session, name, spec, self.policy, self.secret)
            deadline = {"shutdownTime": micro_time(later(utc_now(), time_span(self.ttl)))}
            try:
                claim = await client.patch(
                    SandboxClaim, self.claim.key, {"spec": {"lifecycle": deadline}}
                )
            except NotFound:
                self.claim = None
                raise SetupError(
                    "the sandbox has gone, with its files", "The next call gets a new one."
                ) from None
            if not claim.sandbox_key or claim.status.reason("Ready") == "DependenciesNotReady":
                claim = await served_or_withdrawn(self.session, claim, self.timeout)
        return await client.get(Sandbox, self.session.key(claim.status.sandbox.name))

    async def release(self) -> None:
        with contextlib.suppress(NotFound):
            if self.claim:
                await self.session.client.delete(self.claim)
