"""The conversion webhook, for a kind whose versions have different fields."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Generic, TypeVar

import msgspec

from api.crd.schema import schema_of, with_defaults
from api.model import Json
from api.resource import R, Resource
from informers.callbacks import log_failure

S = TypeVar("S", bound=Resource)

_schema_of: Callable[[type], Json] = functools.cache(schema_of)


@dataclass(frozen=True)
class Converter(Generic[R, S]):
    """Converts between a `served` version of a kind and the `stored` one.

    What one version has no field for is lost in a round trip, unless you keep it in an annotation.
    """

    served: type[R]
    stored: type[S]
    _: KW_ONLY
    to_stored: Callable[[R], S]
    from_stored: Callable[[S], R]


def review_conversion(request: Json, converters: Sequence[Converter[Any, Any]]) -> Json:
    try:
        version = request["desiredAPIVersion"]
        objects = [_converted(raw, version, converters) for raw in request["objects"]]
    except Exception as error:
        log_failure("a conversion failed")
        return {
            "uid": request["uid"],
            "result": {"status": "Failure", "message": str(error) or repr(error)},
        }
    return {"uid": request["uid"], "result": {"status": "Success"}, "convertedObjects": objects}


def _converted(raw: Json, api_version: str, converters: Sequence[Converter[Any, Any]]) -> Json:
    ours = [each for each in converters if each.stored.info.kind == raw["kind"]]
    by_version = {each.served.info.api_version: each for each in ours}
    stored = next(c.stored for c in ours if c.stored.info.group == api_version.partition("/")[0])
    obj: Resource
    if raw["apiVersion"] == stored.info.api_version:
        obj = stored.decode(msgspec.json.encode(raw))
    else:
        source = by_version[raw["apiVersion"]]
        obj = source.to_stored(source.served.decode(msgspec.json.encode(raw)))
    if api_version != stored.info.api_version:
        obj = by_version[api_version].from_stored(obj)
    # A conversion may change no other part of the metadata.
    metadata = raw["metadata"] | {"labels": obj.labels, "annotations": obj.annotations}
    # A model leaves its defaults out, and the server fills in none after a conversion.
    return {**with_defaults(obj.manifest(), _schema_of(type(obj))), "metadata": metadata}
