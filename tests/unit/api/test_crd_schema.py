from typing import Annotated, Literal

import pytest
from msgspec import Meta

from api import Model, Opaque
from api.crd.schema import schema_of


class Example(Model):
    """An example."""

    max_size: Annotated[int, Meta(gt=0)]
    """How large,
    at most."""
    mode: Literal["a"] = "a"
    names: Annotated[list[str], Meta(max_length=2)] | None = None
    port: int | str = 0
    anything: tuple[Opaque, ...] = ()


class Tree(Model):
    children: "tuple[Tree, ...]"


class WithSet(Model):
    members: set[str]


def test_a_schema_carries_descriptions_defaults_and_bounds():
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    size = {"type": "integer", "format": "int64", "minimum": 0, "exclusiveMinimum": True}
    assert schema_of(Example) == {
        "type": "object",
        "description": "An example.",
        "required": ["maxSize"],
        "properties": {
            "maxSize": size | {"description": "How large, at most."},
            "mode": {"type": "string", "enum": ["a"], "default": "a"},
            "names": {"type": "array", "items": {"type": "string"}, "maxItems": 2},
            "port": {"x-kubernetes-int-or-string": True},
            "anything": {"type": "array", "items": anything},
        },
    }


@pytest.mark.parametrize("model", [Tree, WithSet])
def test_what_a_crd_cannot_describe_is_refused_by_name(model):
    with pytest.raises(TypeError, match=model.__name__):
        schema_of(model)
