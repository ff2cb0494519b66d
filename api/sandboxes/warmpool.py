"""The SandboxWarmPool kind."""

from typing import Annotated, Literal

from msgspec import Meta

from api.crd.markers import INT32
from api.model import Model
from api.resource import Column, Key, Resource
from api.sandboxes.names import EXTENSIONS_GROUP
from api.sandboxes.sandbox import AGE_COLUMN


class LocalReference(Model):
    name: str
    """The name of an object in the same namespace."""


class UpdateStrategy(Model):
    type: Literal["Recreate", "OnReplenish"] = "OnReplenish"
    """Recreate replaces outdated members; OnReplenish leaves them until they are claimed."""


class SandboxWarmPoolSpec(Model):
    sandbox_template_ref: LocalReference
    """The SandboxTemplate that members are made from."""
    replicas: Annotated[int, Meta(ge=0), INT32] = 1
    """How many unclaimed sandboxes to keep. With 0, every claim starts cold."""
    update_strategy: UpdateStrategy = UpdateStrategy()
    """What happens to members when the template changes."""
    readiness_grace_period_seconds: Annotated[int, Meta(ge=30), INT32] | None = None
    """How long a member may stay unready before it is replaced. Overrides the controller's flag."""


class SandboxWarmPoolStatus(Model, omit_empty=True):
    replicas: Annotated[int, INT32] = 0
    """Unclaimed members, ready or not."""
    ready_replicas: Annotated[int, INT32] = 0
    """Members that a claim can use at once."""
    selector: str = ""
    """A label selector that matches the members and their pods."""
    observed_generation: Annotated[int, Meta(ge=0)] = 0
    """The metadata.generation that this status describes."""


class SandboxWarmPool(
    Resource,
    group=EXTENSIONS_GROUP,
    version="v1beta1",
    zero_defaults=False,
    short_names=("swp",),
    scalable=True,
    columns=(
        Column("Ready", ".status.readyReplicas", "integer"),
        Column("Desired", ".spec.replicas", "integer"),
        AGE_COLUMN,
        Column("Template", ".spec.sandboxTemplateRef.name", wide=True),
    ),
):
    """Keeps sandboxes started ahead of time, so that a claim need not wait for a pod."""

    spec: SandboxWarmPoolSpec
    """The desired state."""
    status: SandboxWarmPoolStatus = SandboxWarmPoolStatus()
    """The observed state."""

    @property
    def recreates(self) -> bool:
        return self.spec.update_strategy.type == "Recreate"

    @property
    def template_key(self) -> Key:
        return Key(self.namespace, self.spec.sandbox_template_ref.name)
