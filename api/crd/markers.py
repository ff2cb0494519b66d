"""Annotations that add to a field's schema."""

from msgspec import Meta


def kubernetes_schema(name: str) -> Meta:
    """Validate an opaque field against one of Kubernetes' own types."""
    return Meta(extra={"kubernetes": name})


def limits(**keywords: object) -> Meta:
    """OpenAPI keywords, such as maxLength, that the API server checks and decoding does not."""
    return Meta(extra_json_schema=keywords)


INT32 = limits(format="int32")


def keyed_by(*fields: str) -> Meta:
    """No two items of the list may agree in these fields, which are named as on the wire.

    Server-side apply then merges the list item by item.
    """
    keywords = {"x-kubernetes-list-type": "map", "x-kubernetes-list-map-keys": [*fields]}
    return Meta(extra_json_schema=keywords)


def validation(rule: str, message: str, field_path: str = "") -> Meta:
    """Have the API server refuse a value for which this CEL rule is false. `self` is the value."""
    blamed = {"fieldPath": field_path} if field_path else {}
    check = {"rule": rule, "message": message, **blamed}
    return Meta(extra_json_schema={"x-kubernetes-validations": [check]})


def immutable(message: str = "it cannot be changed") -> Meta:
    """Have the API server refuse an edit that changes, adds or removes this field."""
    return Meta(extra={"immutable": message})
