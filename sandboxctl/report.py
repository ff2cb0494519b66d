"""How a command says what it has done to one object."""

import click

from api import (
    Resource,
)
from api.client.client import object_path
from sandboxctl.connection import Session
from sandboxctl.output import emit
from sandboxctl.resolve import reference


async def report(session: Session, obj: Resource, outcome: str, output: str | None) -> None:
    if output is None:
        click.echo(f"{reference(obj)} {outcome}")
        return
    manifest = await session.client.request("GET", object_path(obj.info, obj.key))
    manifest["metadata"].pop("managedFields", None)
    emit(manifest, output)
