"""A policy's `detection`: a record of programs and connections, and what to do about some."""

from typing import Annotated, Literal, TypeAlias

from api.crd.markers import keyed_by, limits, validation
from api.model import Model
from api.sandboxes.egress import Host, RuleName

_Pattern: TypeAlias = Annotated[
    str,
    limits(maxLength=256),
    validation(
        "self.matches('^([^/, ]+|(/[^/, ]+)+)$')",
        "must be one file name or one absolute path, with no arguments",
    ),
]
_Cidr: TypeAlias = Annotated[str, limits(maxLength=43, format="cidr")]


class DetectionRule(Model):
    name: RuleName
    """What events, the record and refusals call it."""
    action: Literal["report", "refuse"] = "report"
    """Either gives an event and a metric. With refuse, the start or the connection also fails."""
    freeze: bool = False
    """Also freeze the sandbox, until `sandboxctl thaw`."""
    presets: Annotated[tuple[Literal["aiClients", "modelEndpoints"], ...], limits(maxItems=2)] = ()
    """Ready lists: the command-line clients of AI models, and the hosts that serve those models."""
    programs: Annotated[tuple[_Pattern, ...], limits(maxItems=64)] = ()
    """File names, or absolute paths. `*` is any text."""
    hosts: Annotated[tuple[Host, ...], limits(maxItems=64)] = ()
    """As in an egress rule."""
    cidrs: Annotated[tuple[_Cidr, ...], limits(maxItems=64)] = ()
    """Ranges of addresses."""


_LISTS_SOMETHING = validation(
    " || ".join(
        f"(has(self.{field}) && size(self.{field}) > 0)"
        for field in ("presets", "programs", "hosts", "cidrs")
    ),
    "give presets, programs, hosts or cidrs",
)


class Detection(Model):
    rules: Annotated[
        tuple[Annotated[DetectionRule, _LISTS_SOMETHING], ...],
        limits(maxItems=16),
        keyed_by("name"),
    ] = ()
    """With none, everything is only recorded."""
