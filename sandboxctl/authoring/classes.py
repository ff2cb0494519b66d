"""Write Python classes for OpenAPI schemas.

Every optional field defaults to None or to no items, whatever the schema's default: the server
fills that in. An enum is a `str`, so that a value from a newer server still decodes.
"""

import json
import keyword
import re
import textwrap
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from api import Condition, Model, Resource, Status
from api.model import Json, fields_of
from sandboxctl.authoring.schemas import Kind, Schemas

_META = "io.k8s.apimachinery.pkg.apis.meta.v1."
_OURS = {
    f"{_META}ObjectMeta": "ObjectMeta",
    f"{_META}LabelSelector": "LabelSelector",
    f"{_META}Condition": "Condition",
    f"{_META}Time": "datetime",
    f"{_META}MicroTime": "str",  # it needs exactly six decimals
    "io.k8s.apimachinery.pkg.api.resource.Quantity": "int | str",
    "io.k8s.apimachinery.pkg.util.intstr.IntOrString": "int | str",
    "io.k8s.api.core.v1.ConfigMap": "ConfigMap",
    "io.k8s.api.core.v1.Secret": "Secret",
}
_SCALARS = {"boolean": "bool", "integer": "int", "number": "float", "string": "str"}
_FORMATS = {"byte": "bytes", "date-time": "datetime"}
_IMPORTS = (
    {"collections.abc": "Mapping Sequence", "datetime": "datetime", "typing": "Any"},
    {"msgspec": "field"},
    {"api": "EMPTY NO_ITEMS Condition LabelSelector Model ObjectMeta Resource Status"},
)
_IMPORTED = {name for group in _IMPORTS for names in group.values() for name in names.split()}
_IN_ANNOTATIONS = {*_IMPORTED, *_SCALARS.values(), "bytes", "tuple"}
_OF_A_CONDITION = {each.encode_name for each in fields_of(Condition)}
_WIDTH = 96


@dataclass
class _Module:
    classes: list[str] = field(default_factory=list)
    names: set[str] = field(default_factory=lambda: {*_IMPORTED})
    code: list[str] = field(default_factory=list)
    """Its lines that are not docstrings, which show what it must import."""
    imports: dict[str, set[str]] = field(default_factory=dict)

    def source(self, docstring: str) -> str:
        used = set(re.findall(r"(?<![\w\"])\w+(?=[\s\[\]),(\"]|$)", "\n".join(self.code), re.M))
        groups = [
            {module: [n for n in names.split() if n in used] for module, names in group.items()}
            for group in _IMPORTS
        ]
        groups[-1] |= {module: sorted(names) for module, names in sorted(self.imports.items())}
        imports = (
            "".join(
                f"from {module} import {', '.join(names)}\n"
                for module, names in group.items()
                if names
            )
            for group in groups
        )
        head = "\n".join([f'"""{docstring}"""\n', *filter(None, imports)])
        return "\n\n".join([head, *self.classes])


class ClassWriter:
    """`module_of` says where the class for a `$ref` goes. By default all go in one module, ""."""

    def __init__(
        self,
        schemas: Schemas,
        *,
        descriptions: bool = True,
        module_of: Callable[[str], str] = lambda reference: "",
    ) -> None:
        self._components = schemas.components
        self._descriptions = descriptions
        self._module_of = module_of
        self._modules: dict[str, _Module] = {}
        self._written: dict[tuple[str, str], str] = {}
        self._unfinished: set[str] = set()
        self._within = ""  # equal parts share a class, but only within one kind
        # Kinds take their names first, so that no part of one gets there before them.
        self._kinds = {
            _reference(kind.schema) or str(number): (
                kind,
                self._new_name(kind.class_name, self._home(kind)),
            )
            for number, kind in enumerate(schemas.kinds)
        }
        for key in self._kinds:
            self._within = key
            self._kind(key)

    def sources(self, docstring: str) -> dict[str, str]:
        return {name: module.source(docstring) for name, module in self._modules.items()}

    def _home(self, kind: Kind) -> str:
        return self._module_of(_reference(kind.schema))

    def _kind(self, key: str) -> str:
        kind, name = self._kinds[key]
        schema, info, home = self._resolved(kind.schema), kind.info, self._home(kind)
        if (home, key) in self._written:
            return name
        self._written[home, key] = name
        if key in _OURS:
            self._module(home).imports.setdefault("api.core", set()).add(f"{name} as {name}")
            return name
        options = {"group": info.group, "version": info.version, "plural": info.plural}
        head = ["Resource", *(f"{key}={_literal(value)}" for key, value in options.items())]
        head += [f"kind={_literal(info.kind)}"] if name != info.kind else []
        head += [] if info.namespaced else ["namespaced=False"]
        fields = {}
        for wire, part in schema.get("properties", {}).items():
            if wire in ("spec", "status") and self._resolved(part).get("properties"):
                fields[wire] = self._spec_or_status(wire, schema, name, home)
            elif wire not in ("apiVersion", "kind", "metadata"):
                fields[wire] = self._field(wire, schema, name, home)
        self._add_class(name, ", ".join(head), Resource, fields, schema, home)
        return name

    def _spec_or_status(self, wire: str, kind: Json, parent: str, home: str) -> tuple[str, str]:
        """Never None where that can be helped, or every use would have to check."""
        part = kind["properties"][wire]
        name = self._type(part, parent + wire.capitalize(), home, is_status=wire == "status")
        if wire == "status" or not self._required(self._resolved(part)):
            return name, f"{name}()"
        always_there = wire in self._required(kind) or _reference(part).startswith("io.k8s.")
        return (name, "") if always_there else (f"{name} | None", "None")

    def _field(
        self, wire: str, parent: Json, owner: str, home: str, optional: bool = False
    ) -> tuple[str, str]:
        """Its annotation, and its default if it has one."""
        part = parent["properties"][wire]
        annotation = self._type(part, owner + _pascal(wire), home)
        # Go writes a time that is not set as null, even where the schema requires one.
        optional = optional or part.get("nullable") or _reference(part).endswith("Time")
        if not optional and wire in self._required(parent):
            return annotation, ""
        defaults = {"Sequence": "NO_ITEMS", "Mapping": "EMPTY", "ObjectMeta": "ObjectMeta()"}
        if default := defaults.get(annotation.partition("[")[0]):
            return annotation, default
        return annotation if annotation == "Any" else f"{annotation} | None", "None"

    def _type(self, node: Json, suggested: str, home: str, is_status: bool = False) -> str:
        reference, schema = _reference(node), self._resolved(node)
        if reference in _OURS:
            return _OURS[reference]
        if schema.get("x-kubernetes-int-or-string"):
            return "int | str"
        if schema.get("properties", {}).keys() == {"matchExpressions", "matchLabels"}:
            return "LabelSelector"
        if schema.get("properties"):
            if not reference:
                return self._part(schema, suggested, home, is_status)
            there = self._module_of(reference)
            if reference in self._kinds:
                name = self._kind(reference)
            else:
                name = self._part(schema, reference.rpartition(".")[2], there, is_status, reference)
            if there != home:
                self._module(home).imports.setdefault(there, set()).add(name)
            return name
        if schema.get("type") in ("array", "object"):
            inner = schema.get("items") or schema.get("additionalProperties")
            item = self._type(inner, suggested, home) if isinstance(inner, dict) else "Any"
            if item != "Any" and inner and inner.get("nullable"):
                item += " | None"
            return f"Sequence[{item}]" if schema["type"] == "array" else f"Mapping[str, {item}]"
        scalar = _SCALARS.get(schema.get("type", ""), "Any")
        return _FORMATS.get(schema.get("format", ""), scalar) if scalar == "str" else scalar

    def _part(self, schema: Json, suggested: str, home: str, is_status: bool, key: str = "") -> str:
        key = key or json.dumps(
            [self._within, schema["properties"], self._required(schema), is_status]
        )
        if (home, key) in self._written:
            return self._written[home, key]
        name = self._written[home, key] = self._new_name(suggested, home)
        self._unfinished.add(name)
        condition = self._condition_of(schema) if is_status else None
        fields = {
            wire: self._field(wire, schema, name, home, optional=is_status)
            for wire in schema["properties"]
            if not (condition and wire == "conditions")
        }
        if condition and condition["properties"].keys() - _OF_A_CONDITION:
            extended = self._condition(condition, name.removesuffix("Status"), home)
            fields["conditions"] = f"tuple[{extended}, ...]", "()"
        base = Status if condition else Model
        self._add_class(name, base.__name__, base, fields, schema, home)
        self._unfinished.remove(name)
        return name

    def _condition_of(self, status: Json) -> Json | None:
        """The schema of its conditions, if they are of the usual sort."""
        item = self._resolved(status["properties"].get("conditions", {}).get("items", {}))
        usual = {"type": "string", "status": "string", "reason": "string", "message": "string"}
        usual |= {"observedGeneration": "integer", "lastTransitionTime": "date-time"}
        parts = {k: self._resolved(v) for k, v in item.get("properties", {}).items() if k in usual}
        fits = all(usual[k] in (v.get("type"), v.get("format")) for k, v in parts.items())
        return item if fits and {"type", "status"} <= parts.keys() else None

    def _condition(self, schema: Json, owner: str, home: str) -> str:
        name = self._new_name(f"{owner}Condition", home)
        more = (wire for wire in schema["properties"] if wire not in _OF_A_CONDITION)
        fields = {wire: self._field(wire, schema, name, home, optional=True) for wire in more}
        self._add_class(name, "Condition", Condition, fields, schema, home)
        return name

    def _add_class(
        self,
        name: str,
        head: str,
        base: type[Model],
        fields: dict[str, tuple[str, str]],
        schema: Json,
        home: str,
    ) -> None:
        module, taken = self._module(home), {*dir(base), "info", *_IN_ANNOTATIONS} - {"conditions"}
        taken -= set() if base is Resource else {"info"}
        body = [*self._docstring(schema)]
        body += [""] if body and fields else []
        module.code.append(f"({head})")
        for wire, (annotation, default) in fields.items():
            if re.search(r'["\\\x00-\x1f]', wire):
                body.append(
                    f"# No model can have the field {_literal(wire)}. Writes leave it as it is."
                )
                continue
            attribute = _attribute(wire, taken)
            if _camel(attribute) != wire:
                default = f"field(name={_literal(wire)}{default and f', default={default}'})"
            if self._unfinished & {*re.findall(r"\w+", annotation)}:  # it contains itself
                annotation = f'"{annotation}"'
            module.code.append(f"{annotation.strip(chr(34))} {default.replace('=', ' ')}")
            body.append(f"{attribute}: {annotation}{default and f' = {default}'}")
            body += self._docstring(schema["properties"][wire])
        lines = textwrap.indent(
            "\n".join(body if any(line[:1] not in "#" for line in body) else [*body, "pass"]),
            "    ",
        )
        module.classes.append(f"class {name}({head}):\n{lines}\n")

    def _docstring(self, schema: Json) -> Iterator[str]:
        if self._descriptions and (text := " ".join(str(schema.get("description") or "").split())):
            escaped = _literal(text)[1:-1]
            wrapped = textwrap.wrap(
                f'"""{escaped}"""', _WIDTH, break_long_words=False, break_on_hyphens=False
            )
            yield from wrapped

    def _resolved(self, node: Json) -> Json:
        return self._components.get(_reference(node), node)

    def _required(self, schema: Json) -> list[str]:
        """Those that the server gives a default may be left out."""
        given = schema.get("properties", {})
        return [n for n in schema.get("required", ()) if not given.get(n, {}).get("default")]

    def _module(self, name: str) -> _Module:
        return self._modules.setdefault(name, _Module())

    def _new_name(self, suggested: str, home: str) -> str:
        names, stem = self._module(home).names, _pascal(suggested)
        name = stem = stem if stem[:1].isalpha() and not keyword.iskeyword(stem) else f"X{stem}"
        number = 1
        while name in names:
            name = f"{stem}{(number := number + 1)}"
        names.add(name)
        return name


def _reference(node: Json) -> str:
    return str((node.get("allOf") or [node])[0].get("$ref", "")).rpartition("/")[2]


def _literal(text: str) -> str:
    """A Python string that says exactly this."""
    escaped = (c if c.isprintable() and c not in '\\"' else ascii(c)[1:-1] for c in str(text))
    return '"' + "".join('\\"' if each == '"' else each for each in escaped) + '"'


def _pascal(name: str) -> str:
    return "".join(word[0].upper() + word[1:] for word in re.findall("[A-Za-z0-9]+", name))


def _camel(attribute: str) -> str:
    """The name on the wire that a model gives this attribute, where there is no doubt."""
    if not re.fullmatch("[a-z][a-z0-9]*(_[a-z]+[0-9]*)*", attribute):
        return ""
    first, *rest = attribute.split("_")
    return first + "".join(map(str.capitalize, rest))


def _attribute(wire: str, taken: set[str]) -> str:
    """Such as `pod_ips` for podIPs, and `from_` for a keyword."""
    words = re.findall(r"[A-Z]{2,}s(?![a-z])|[A-Z]+[0-9]*(?![a-z])|[A-Z]?[a-z0-9]+", wire)
    name = "_".join(words).lower()
    name = name if name[:1].isalpha() else f"x_{name}"
    while keyword.iskeyword(name) or name in taken:
        name += "_"
    taken.add(name)
    return name
