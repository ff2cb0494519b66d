"""`token`."""

import math
import time

import click

from api import Key, Sandbox, Secret, SetupError, ShortSandbox
from dataplane.router.tokens import Grant, Keys, parse_keys, read_keys
from sandboxctl.commands.reaching import router_namespace_option
from sandboxctl.connection import Session, Target, asynchronous, cluster_options
from sandboxctl.install.router import ROUTER, SECRET_KEY
from sandboxctl.naming import in_charge_of, resolve_sandbox
from sandboxctl.parameters import positive_duration, served_name, unicode_text


@click.command()
@served_name
@click.option(
    "--ttl",
    type=positive_duration,
    default="1h",
    show_default=True,
    metavar="DURATION",
    help="How long it lasts.",
)
@click.option(
    "--key-file",
    metavar="FILE",
    help="The secret, or an Ed25519 private key; by default the router's Secret.",
)
@click.option("--port", type=click.IntRange(1, 65535), help="Only this port (Ed25519).")
@click.option("--method", "methods", multiple=True, help="Only these methods (Ed25519).")
@click.option(
    "--path", type=unicode_text, default="", metavar="PATH", help="Only this exact path (Ed25519)."
)
@router_namespace_option
@cluster_options
@asynchronous
async def token(
    target: Target,
    name: str,
    ttl: float,
    key_file: str | None,
    port: int | None,
    methods: list[str],
    path: str,
    router_namespace: str,
) -> None:
    """Print a token that reaches one claim or sandbox, for a router in scoped-token mode."""
    if path and (not path.startswith("/") or "?" in path):
        raise click.UsageError("--path starts with / and has no query.")
    async with target.connect(Sandbox) as session:
        keys = read_keys(key_file) if key_file else await _routers_keys(session, router_namespace)
        sandbox = await resolve_sandbox(session, name)
        uid = sandbox.uid
        if isinstance(short := await in_charge_of(session, sandbox), ShortSandbox):
            uid = (await session.client.get(Sandbox, short.sandbox_key)).uid
    if not (keys.secret or keys.private):
        raise SetupError("a public key cannot issue tokens", "Give the private one as --key-file.")
    expiry = math.ceil(time.time() + ttl)
    if keys.private:
        allowed = tuple(method.upper() for method in methods)
        grant = Grant(*sandbox.key, expiry, uid, port or 0, allowed, path)
    elif port or methods or path:
        raise click.UsageError("--port, --method and --path need an Ed25519 key.")
    else:
        grant = Grant(*sandbox.key, expiry, uid)
    click.echo(keys.issue(grant))


async def _routers_keys(session: Session, namespace: str) -> Keys:
    secret = await session.client.find(Secret, Key(namespace, ROUTER))
    where = f"the entry {SECRET_KEY!r} of secret/{ROUTER} in namespace {namespace}"
    if secret is None or SECRET_KEY not in secret.data:
        raise SetupError(f"cannot find {where}", "Create it, or give --key-file.")
    return parse_keys(secret.data[SECRET_KEY], where)
