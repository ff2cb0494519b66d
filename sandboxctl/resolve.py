"""Find the object that a person means by NAME or KIND/NAME."""

import contextlib
from collections.abc import Sequence

import click

from api import (
    Forbidden,
    NotFound,
    NotServed,
    Resource,
    Sandbox,
    SandboxClaim,
    SandboxTemplate,
    SandboxWarmPool,
    SetupError,
    ShortSandbox,
)
from api.resource import R
from api.sandboxes.short_form import short_form_of
from sandboxctl.connection import Session
from sandboxctl.wait import explain_hint

NICKNAMES: dict[type[Resource], str] = {
    SandboxClaim: "claim",
    Sandbox: "sandbox",
    ShortSandbox: "sbx",
    SandboxWarmPool: "pool",
    SandboxTemplate: "template",
}


async def resolve(session: Session, text: str, kinds: Sequence[type[Resource]]) -> Resource:
    """A bare name is tried as each of `kinds` in turn."""
    prefix, slash, name = text.rpartition("/")
    if slash:
        named = [kind for kind in kinds if prefix.lower().partition(".")[0] in _spellings(kind)]
        if not named:
            raise click.UsageError(f"{prefix!r} is not a {_either(kinds)}.")
        kinds = named
    forbidden = []
    for kind in kinds:
        try:
            with contextlib.suppress(NotFound, NotServed):  # a cluster may have Sandboxes alone
                return await session.client.get(kind, session.key(name))
        except Forbidden as error:  # and a user may have short forms alone
            forbidden += [error] if kind is not ShortSandbox or len(kinds) == 1 else []
    if forbidden:
        raise forbidden[0]
    raise SetupError(
        f"there is no {_either(kinds)} {name!r} in namespace {session.namespace}",
        "List them with `sandboxctl status`, or in all namespaces with -A.",
    )


async def resolve_sandbox(session: Session, name: str) -> Sandbox | ShortSandbox:
    """A Sandbox that is in someone's use, by its own name or by its claim's."""
    found = await resolve(session, name, [SandboxClaim, Sandbox, ShortSandbox])
    if isinstance(found, SandboxClaim):
        if found.sandbox_key is None:
            raise SetupError(f"{reference(found)} has no sandbox", explain_hint(found))
        found = await session.client.get(Sandbox, found.sandbox_key)
    assert isinstance(found, Sandbox | ShortSandbox)
    if pool := found.controller_key(SandboxWarmPool):
        raise SetupError(
            f"{reference(found)} is an unclaimed member of pool/{pool.name}",
            "Claim one, or scale the pool.",
        )
    return found


async def in_charge_of(session: Session, obj: R) -> R | ShortSandbox:
    """A short form would undo any edit to the Sandbox that it has made."""
    key = short_form_of(obj)
    short = await session.client.find(ShortSandbox, key) if key else None
    return short if short and (short.sandbox_key == obj.key or obj.controlled_by(short)) else obj


def reference(obj: Resource) -> str:
    return f"{NICKNAMES.get(type(obj), obj.info.kind.lower())}/{obj.name}"


def _spellings(kind: type[Resource]) -> set[str]:
    info = kind.info
    return {
        NICKNAMES[kind],
        f"{NICKNAMES[kind]}s",
        info.kind.lower(),
        info.plural,
        *info.short_names,
    }


def _either(kinds: Sequence[type[Resource]]) -> str:
    return " or ".join(dict.fromkeys(NICKNAMES[Sandbox if k is ShortSandbox else k] for k in kinds))
