"""Turn the marks of `immutable` fields into CEL rules."""

import re
from collections.abc import Iterator

from api.model import Json

MARK = "immutable"

_RESERVED = re.compile(
    "true|false|null|in|as|break|const|continue|else|for|function|if|import|let|loop|package"
    "|namespace|return|var|void|while"
)
_ESCAPES = {"__": "__underscores__", ".": "__dot__", "-": "__dash__", "/": "__slash__"}


def enforce_immutability(schema: Json) -> Json:
    """A field's own rule runs only if it is in both versions, so the root checks that it is."""
    for path, message in [*_marked(schema, ())]:
        if path:
            rule = f"({_has('self', path)}) == ({_has('oldSelf', path)})"
            _add_rule(schema, rule, f"{'.'.join(path)}: {message}")
    return schema


def _marked(schema: Json, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], str]]:
    if (message := schema.pop(MARK, None)) is not None:
        _add_rule(schema, "self == oldSelf", message)
        yield path, message
    for name, field in schema.get("properties", {}).items():
        yield from _marked(field, (*path, name))
    for key in schema.keys() & {"items", "additionalProperties"}:
        enforce_immutability(schema[key])  # items may come and go


def _add_rule(schema: Json, rule: str, message: str) -> None:
    earlier = schema.get("x-kubernetes-validations", ())
    schema["x-kubernetes-validations"] = [*earlier, {"rule": rule, "message": message}]


def _has(root: str, path: tuple[str, ...]) -> str:
    names = [root, *map(_identifier, path)]
    return " && ".join(f"has({'.'.join(names[: end + 1])})" for end in range(1, len(names)))


def _identifier(name: str) -> str:
    if _RESERVED.fullmatch(name):
        return f"__{name}__"
    return re.sub(r"__|[./-]", lambda found: _ESCAPES[found[0]], name)
