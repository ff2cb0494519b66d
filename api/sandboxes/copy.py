"""The SandboxCopy kind, by which the controller has a router copy files between sandboxes.

The router copies because a policy lets nothing else in. Only the controller may create one.
"""

from typing import Annotated, Literal

from msgspec import Meta

from api.model import Model
from api.resource import Column, Resource
from api.sandboxes.names import OUR_GROUP
from api.sandboxes.sandbox import AGE_COLUMN


class CopyEnd(Model):
    name: str
    """Of a Sandbox in the same namespace."""
    uid: str
    """No other Sandbox of that name will do."""
    packed: bool = False
    """It keeps the files as one tar archive, for a snapshot."""


class CopySpec(Model):
    source: CopyEnd
    """It is paused while its files are read."""
    targets: tuple[CopyEnd, ...] = ()
    """Their files are replaced. With none, the source is only paused, until `released`."""
    released: bool = False
    """The pause may end."""
    seal: bool = False
    """Nothing runs in the targets afterwards, so that their files can be archived as they came."""


class CopyStatus(Model, omit_empty=True):
    phase: Literal["Copying", "Paused", "Committing", "Succeeded", "Failed"] | None = None
    """Before Committing no target has changed, and deleting this object cancels the copy."""
    attempts: Annotated[int, Meta(ge=0)] = 0
    """The router that raised this last is the one at work."""
    heartbeats: Annotated[int, Meta(ge=0)] = 0
    """If it stops rising, another router takes over."""
    message: str = ""
    """Why it failed, or why the last attempt did."""
    size_bytes: Annotated[int, Meta(ge=0)] = 0
    """Of the files, as a tar archive."""
    paused_ms: Annotated[int, Meta(ge=0)] = 0
    """For how long the source stood still."""

    @property
    def finished(self) -> bool:
        return self.phase in ("Succeeded", "Failed")


class SandboxCopy(
    Resource,
    group=OUR_GROUP,
    version="v1alpha1",
    plural="sandboxcopies",
    zero_defaults=False,
    columns=(
        Column("Source", ".spec.source.name"),
        Column("Phase", ".status.phase"),
        AGE_COLUMN,
        Column("Message", ".status.message"),
    ),
):
    """One copy of a workspace that is under way. The controller creates and deletes it."""

    spec: CopySpec
    """Written by the controller."""
    status: CopyStatus = CopyStatus()
    """Written by the router."""
