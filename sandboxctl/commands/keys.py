"""`keys create`, `keys list`, `keys revoke` and `link`: access through the E2B API."""

import collections
import math
import os
from collections.abc import Callable
from urllib.parse import quote

import aiohttp
import click
from click.decorators import FC

from api import (
    AlreadyExists,
    Client,
    Key,
    ObjectMeta,
    SandboxClaim,
    SandboxKey,
    SandboxKeySpec,
    Selector,
    SetupError,
)
from api.clock import later, time_span, utc_now
from api.sandboxes import names
from api.sandboxes.key import digest_of, new_secret
from api.selectors import is_object_name
from sandboxctl.connection import Target, asynchronous, cluster_command, names_of
from sandboxctl.options import duration_option
from sandboxctl.output import emit, output_option, printable, short_duration
from sandboxctl.overview import table_of, wide_console

_DEFAULTS = SandboxKeySpec(sha256="")
_LARGEST = 2**31 - 1
_LONGEST_NAME = 63
_LARGEST_IN_A_SPAN = 99_999


@click.group()
def keys() -> None:
    """Manage a namespace's keys to the E2B API."""


def _limit_option(flag: str, default: int, least: int, meaning: str) -> Callable[[FC], FC]:
    number = click.IntRange(least, _LARGEST)
    return click.option(
        flag, type=number, default=default, show_default=True, metavar="N", help=meaning
    )


@cluster_command(name="create")
@click.argument("name")
@duration_option("--ttl", None, "It expires after, say, 90d.")
@_limit_option("--max-sandboxes", _DEFAULTS.max_sandboxes, 0, "At once, paused ones too.")
@_limit_option("--max-snapshots", _DEFAULTS.max_snapshots, 0, "At once.")
@_limit_option("--rate", _DEFAULTS.requests_per_second, 1, "Control calls a second, per replica.")
@duration_option("--max-lifetime", None, "Delete each of its sandboxes after, say, 24h.")
@click.option("--allow-public-traffic", is_flag=True, help="Let it open ports to anyone.")
async def create(
    target: Target,
    name: str,
    ttl: float | None,
    max_sandboxes: int,
    max_snapshots: int,
    rate: int,
    max_lifetime: float | None,
    allow_public_traffic: bool,
) -> None:
    """Create a key, and print it. It is stored only as a digest, so it is shown this once."""
    if not is_object_name(name) or len(name) > _LONGEST_NAME:
        raise click.UsageError(
            f"NAME has up to {_LONGEST_NAME} lower-case letters, digits and '-'."
        )
    spec = SandboxKeySpec(
        sha256="",
        expires_at=later(utc_now(), time_span(ttl)) if ttl else None,
        max_sandboxes=max_sandboxes,
        max_snapshots=max_snapshots,
        requests_per_second=rate,
        max_lifetime=_span(max_lifetime) if max_lifetime else None,
        allow_public_traffic=allow_public_traffic,
    )
    async with target.connect(SandboxKey) as session:
        click.echo(await create_key(session.client, session.key(name), spec))


async def create_key(client: Client, key: Key, limits: SandboxKeySpec = _DEFAULTS) -> str:
    """Returns its secret."""
    secret, metadata = new_secret(key), ObjectMeta(name=key.name, namespace=key.namespace)
    try:
        await client.create(
            SandboxKey(metadata=metadata, spec=limits.replace(sha256=digest_of(secret)))
        )
    except AlreadyExists:
        raise SetupError(
            f"key {key.name} exists already", "Revoke it, or choose another name."
        ) from None
    return secret


def _span(seconds: float) -> str:
    whole = math.ceil(seconds)
    for unit, size in (("d", 86400), ("h", 3600), ("m", 60), ("s", 1)):
        if whole % size == 0 and whole // size <= _LARGEST_IN_A_SPAN:
            return f"{whole // size}{unit}"
    raise click.UsageError(f"--max-lifetime is up to {_LARGEST_IN_A_SPAN} of one unit, as in 36h.")


@cluster_command(name="list")
@output_option
async def list_keys(target: Target, output: str | None) -> None:
    """List the keys, with their limits and how many sandboxes each has."""
    async with target.connect(SandboxKey) as (client, namespace):
        found = await client.list(SandboxKey, namespace)
        claims = await client.list(SandboxClaim, namespace, Selector.parse(names.API_KEY))
    if output:
        emit(
            {"apiVersion": "v1", "kind": "List", "items": [each.manifest() for each in found]},
            output,
        )
    elif found:
        used = collections.Counter(claim.labels[names.API_KEY] for claim in claims)
        wide_console().print(table_of([_row(each, used[each.name]) for each in found]))
    else:
        click.echo(f"Namespace {namespace} has no keys.")


def _row(key: SandboxKey, used: int) -> dict[str, str]:
    spec, now = key.spec, utc_now()
    left = f"in {short_duration(spec.expires_at - now)}" if spec.expires_at else "never"
    return {
        "KEY": key.name,
        "SANDBOXES": f"{used}/{spec.max_sandboxes}",
        "RATE": f"{spec.requests_per_second}/s",
        "LIFETIME": spec.max_lifetime or "any",
        "EXPIRES": "expired" if key.has_expired(now) else left,
        "AGE": short_duration(now - key.created),
    }


@cluster_command(name="revoke")
@click.argument("name", shell_complete=names_of(SandboxKey))
async def revoke(target: Target, name: str) -> None:
    """Delete a key. Its tokens and links stop working too; its sandboxes stay."""
    async with target.connect(SandboxKey) as session:
        if (key := await session.client.find(SandboxKey, session.key(name))) is None:
            cause = f"namespace {session.namespace} has no key {printable(name)}"
            raise SetupError(cause, "See `sandboxctl keys list`.")
        await session.client.delete(key)
    click.echo(f"key {name} revoked")


for command in (create, list_keys, revoke):
    keys.add_command(command)


@click.command()
@click.argument("sandbox_id", metavar="ID")
@click.argument("port", type=click.IntRange(1, 65535))
@duration_option("--ttl", "1h", "How long it works; 30d at most.")
@asynchronous
async def link(sandbox_id: str, port: int, ttl: float) -> None:
    """Print a link to a port of an E2B sandbox. It reads the SDK's variables, and no kubeconfig."""
    domain, key = (os.environ.get(name, "").strip() for name in ("E2B_DOMAIN", "E2B_API_KEY"))
    api = os.environ.get("E2B_API_URL", "").strip() or (domain and f"https://api.{domain}")
    if not (api and key.isascii() and key.isprintable() and key):
        raise click.UsageError("Set E2B_API_KEY, and E2B_API_URL or E2B_DOMAIN.")
    url = f"{api.rstrip('/')}/sandboxes/{quote(sandbox_id, safe='')}/links"
    asked = {"port": port, "seconds": math.ceil(ttl)}
    try:
        async with (
            aiohttp.ClientSession(headers={"X-API-Key": key}, trust_env=True) as session,
            session.post(url, json=asked, allow_redirects=False) as response,
        ):
            told = await response.json()
    except (aiohttp.ClientError, TimeoutError, ValueError) as error:
        raise SetupError(printable(f"cannot call {api}: {error}"), "Check that address.") from None
    if "url" not in told:
        raise SetupError(printable(str(told.get("message"))).rstrip("."), "No link was made.")
    click.echo(printable(told["url"]))
