"""Find the object that a person means by NAME or KIND/NAME."""

import contextlib
from collections.abc import Sequence

import click

from api import (
    NotFound,
    NotServed,
    Resource,
    Sandbox,
    SandboxClaim,
    SandboxTemplate,
    SandboxWarmPool,
    SetupError,
)
from sandboxctl.connection import Session

NICKNAMES: dict[type[Resource], str] = {
    SandboxClaim: "claim",
    Sandbox: "sandbox",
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
    for kind in kinds:
        with contextlib.suppress(NotFound, NotServed):  # a cluster may have Sandboxes alone
            return await session.client.get(kind, session.key(name))
    raise SetupError(
        f"there is no {_either(kinds)} {name!r} in namespace {session.namespace}",
        "List them with `sandboxctl status -A`.",
    )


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
    return " or ".join(NICKNAMES[kind] for kind in kinds)
