"""Annotations that add to a field's schema."""

from msgspec import Meta

INT32 = Meta(extra_json_schema={"format": "int32"})


def kubernetes_schema(name: str) -> Meta:
    """Validate an opaque field against one of Kubernetes' own types."""
    return Meta(extra={"kubernetes": name})


def validation(rule: str, message: str) -> Meta:
    """Have the API server refuse a value for which this CEL rule is false."""
    return Meta(
        extra_json_schema={"x-kubernetes-validations": [{"rule": rule, "message": message}]}
    )
