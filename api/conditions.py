"""Status conditions."""

from collections.abc import Iterable
from datetime import datetime
from typing import Annotated, Self

import msgspec
from msgspec import Meta
from msgspec.structs import force_setattr

from api.crd.markers import limits
from api.frozen import LONGEST_SHARED, shared
from api.model import Model, provenance, set_provenance

_LONGEST_MESSAGE = 32768

_CAMEL_CASE = limits(
    minLength=1, maxLength=1024, pattern="^[A-Za-z]([A-Za-z0-9_,:]*[A-Za-z0-9_])?$"
)
# Built-in kinds leave some of these out, so only the CRD insists on them.
_COMPLETE = limits(required=["type", "status", "reason", "message", "lastTransitionTime"])


class Condition(Model, omit_defaults=False, omit_empty=True):
    """One aspect of an object's state."""

    type: Annotated[str, limits(maxLength=316)]
    """What the condition is about, such as Ready."""
    status: Annotated[str, limits(enum=["True", "False", "Unknown"])]
    """Whether it holds."""
    reason: Annotated[str, _CAMEL_CASE] = ""
    """Why, as one word for programs."""
    message: Annotated[str, limits(maxLength=_LONGEST_MESSAGE)] = ""
    """Why, for people."""
    last_transition_time: datetime | None = None
    """When the status last changed."""
    observed_generation: Annotated[int, Meta(ge=0)] = 0
    """The metadata.generation that the condition describes."""

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("type", "status", "reason", "message"):
            if type(text := getattr(self, name)) is str and 0 < len(text) <= LONGEST_SHARED:
                force_setattr(self, name, shared(text))

    @classmethod
    def true(cls, type_: str, /, reason: str, message: str = "") -> Self:
        """One whose status is True."""
        return cls(type=type_, status="True", reason=reason, message=message)

    @classmethod
    def false(cls, type_: str, /, reason: str, message: str = "") -> Self:
        """One whose status is False."""
        return cls(type=type_, status="False", reason=reason, message=message)

    @classmethod
    def unknown(cls, type_: str, /, reason: str, message: str = "") -> Self:
        """One whose status is Unknown."""
        return cls(type=type_, status="Unknown", reason=reason, message=message)


class Status(Model):
    """The observed state."""

    conditions: tuple[Annotated[Condition, _COMPLETE], ...] = ()
    """The latest observations, at most one of each type."""

    def condition(self, type_: str) -> Condition | None:
        """The condition of this type, whichever generation it describes."""
        for condition in self.conditions:
            if condition.type == type_:
                return condition
        return None

    def holds(self, type_: str) -> bool:
        """Whether the condition is True, and was set after the last edit of the object's spec."""
        if (condition := self.condition(type_)) is None or condition.status != "True":
            return False
        return not self._predates(condition, provenance(self).generation)

    def is_true(self, type_: str) -> bool:
        """Whether the condition is True, whichever generation it describes."""
        condition = self.condition(type_)
        return condition is not None and condition.status == "True"

    def reason(self, type_: str) -> str:
        """The condition's reason, whichever generation it describes. Empty if there is none."""
        condition = self.condition(type_)
        return condition.reason if condition else ""

    def since(self, type_: str) -> datetime | None:
        """When the condition last changed its status."""
        condition = self.condition(type_)
        return condition.last_transition_time if condition else None

    def with_conditions(self, updates: Iterable[Condition], generation: int, now: datetime) -> Self:
        """Set these conditions and keep the rest. A transition time moves only on a flip."""
        merged = {condition.type: condition for condition in self.conditions}
        for update in updates:
            previous = merged.get(update.type)
            if previous and not isinstance(update, type(previous)):  # keep its class's own fields
                update = previous.replace(**msgspec.structs.asdict(update))
            if previous and previous.status == update.status:
                since = previous.last_transition_time
            else:
                since = update.last_transition_time
            merged[update.type] = update.replace(
                last_transition_time=since or now.replace(microsecond=0),
                observed_generation=generation,
                message=update.message[:_LONGEST_MESSAGE],
            )
        return self.replace(conditions=tuple(merged.values()))

    def at_generation(self, generation: int) -> Self:
        # For Resource. A status lacks its object's generation, which `holds` must know.
        if not any(self._predates(each, generation) for each in self.conditions):
            return self
        copy = self.replace()
        set_provenance(copy, provenance(self)._replace(generation=generation))
        return copy

    def _predates(self, condition: Condition, generation: int) -> bool:
        # A Deployment, among others, reports one generation for its whole status.
        observed = condition.observed_generation or getattr(self, "observed_generation", 0) or 0
        return 0 < observed < generation
