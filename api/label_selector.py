"""A label selector as a field of an object."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from api.crd.markers import limits
from api.frozen import EMPTY, NO_ITEMS
from api.model import Model
from api.selectors import Selector


class LabelSelectorRequirement(Model):
    """One condition on one label."""

    key: str
    """The label's key."""
    operator: Annotated[str, limits(enum=["In", "NotIn", "Exists", "DoesNotExist"])]
    """How the label relates to the values."""
    values: Sequence[str] = NO_ITEMS
    """For In and NotIn."""


class LabelSelector(Model):
    """Chooses the objects that meet all of its conditions. With none, it chooses every object."""

    match_labels: Mapping[str, str] = EMPTY
    """Labels that an object must have."""
    match_expressions: Sequence[LabelSelectorRequirement] = NO_ITEMS
    """More conditions on its labels."""

    def selector(self) -> Selector:
        """For `cache.list` and the client. Raises ValueError if a key or a value is not valid."""
        labels = [(key, "In", [value]) for key, value in self.match_labels.items()]
        expressions = [(e.key, e.operator, e.values) for e in self.match_expressions]
        return Selector.of_expressions([*labels, *expressions])
