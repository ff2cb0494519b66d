"""`token`."""

import math
import time

import click

from api import Key, Sandbox, SandboxClaim, Secret, SetupError, ShortSandbox
from dataplane.router.auth import bearer_token
from dataplane.router.tokens import Grant, Keys, parse_keys, read_keys
from sandboxctl.commands.exec import router_namespace_option
from sandboxctl.connection import Session, Target, cluster_command, names_of
from sandboxctl.install.proxies import ROUTER, SECRET_KEY
from sandboxctl.options import duration_option, unicode_text
from sandboxctl.resolve import in_charge_of, resolve_sandbox


@cluster_command()
@click.argument("name", required=False, shell_complete=names_of(SandboxClaim, Sandbox))
@click.option("--own", is_flag=True, help="Print your kubeconfig's own token, in place of NAME's.")
@duration_option("--ttl", "1h", "How long it lasts.")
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
async def token(
    target: Target,
    name: str | None,
    own: bool,
    ttl: float,
    key_file: str | None,
    port: int | None,
    methods: list[str],
    path: str,
    router_namespace: str,
) -> None:
    """Print a token for the router: your own, or for scoped-token mode one for NAME alone."""
    if own == (name is not None) or (own and (key_file or port or methods or path)):
        raise click.UsageError("Give NAME, or --own alone.")
    if name is None:
        click.echo(await _own_token(target))
        return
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
    if (port or methods or path) and not keys.private:
        raise click.UsageError("--port, --method and --path need an Ed25519 key.")
    allowed = tuple(method.upper() for method in methods)
    grant = Grant(*sandbox.key, math.ceil(time.time() + ttl), uid, port or 0, allowed, path)
    click.echo(keys.issue(grant))


async def _own_token(target: Target) -> str:
    async with target.connect() as session:
        login = await session.client.credentials.current()
    if login.impersonation:
        raise SetupError(
            "your kubeconfig acts `as` another user, but its token has all of your own rights",
            "Use a context without `as`, or `kubectl create token`.",
        )
    if not (found := bearer_token(login.authorization or "")):
        raise SetupError(
            "your kubeconfig has no token, as when it logs in by certificate",
            "Forward a port, as sandboxctl does without --router, or use `kubectl create token`.",
        )
    return found


async def _routers_keys(session: Session, namespace: str) -> Keys:
    secret = await session.client.find(Secret, Key(namespace, ROUTER))
    where = f"the entry {SECRET_KEY!r} of secret/{ROUTER} in namespace {namespace}"
    if secret is None or SECRET_KEY not in secret.data:
        raise SetupError(f"cannot find {where}", "Create it, or give --key-file.")
    return parse_keys(secret.data[SECRET_KEY], where)
