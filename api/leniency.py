"""Mend what the API server stores and a model cannot decode. Only a failed decode comes here."""

import functools
from datetime import datetime
from typing import Any

import msgspec
from msgspec import inspect

from api.clock import nearest_time


def mended(encoded: bytes | msgspec.Raw, model: type) -> bytes:
    """It admits times that Python lacks, such as the year 0, and Go writes a nil slice as null."""
    return msgspec.json.encode(_mend(msgspec.json.decode(encoded), inspect.type_info(model)))


def _mend(value: Any, info: inspect.Type) -> Any:
    match info, value:
        case inspect.Metadata(type=inner), _:
            return _mend(value, inner)
        case inspect.UnionType(types=types), _ if value is not None:
            return functools.reduce(_mend, types, value)
        case inspect.StructType(fields=fields), dict():
            held = (field for field in fields if field.encode_name in value)
            return value | {f.encode_name: _mend(value[f.encode_name], f.type) for f in held}
        case inspect.DictType(value_type=inner), dict() | None:
            return {key: _mend(item, inner) for key, item in (value or {}).items()}
        case inspect.CollectionType(item_type=inner), list() | None:
            return [_mend(item, inner) for item in value or ()]
        case inspect.DateTimeType(), str():
            try:
                return msgspec.convert(value, datetime)
            except msgspec.ValidationError:
                return nearest_time(value) or value
    return value
