"""The docstrings of a class and of its fields, as one line each."""

import ast
import functools
import itertools
import sys
from collections.abc import Iterator
from inspect import getsource


def field_descriptions(model: type) -> dict[str, str]:
    """Python drops the string that follows a field, so read it from the source."""
    descriptions = {}
    for base in reversed(model.__mro__):
        for field, following in itertools.pairwise(_statements(base)):
            match field, following:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    descriptions[name] = one_line(text)
    return descriptions


def _statements(model: type) -> list[ast.stmt]:
    name = model.__qualname__.replace(".<locals>", "")
    return _class_bodies(model.__module__).get(name, [])


@functools.cache
def _class_bodies(module: str) -> dict[str, list[ast.stmt]]:
    try:
        return dict(_classes_under(ast.parse(getsource(sys.modules[module])), ""))
    except (KeyError, OSError, TypeError, SyntaxError):  # built in, or typed at a prompt
        return {}


def _classes_under(node: ast.AST, prefix: str) -> Iterator[tuple[str, list[ast.stmt]]]:
    for child in ast.iter_child_nodes(node):
        if isinstance(child, ast.ClassDef):
            yield prefix + child.name, child.body
        if isinstance(child, ast.stmt):
            name = getattr(child, "name", "")
            yield from _classes_under(child, f"{prefix}{name}." if name else prefix)


def one_line(text: str) -> str:
    return " ".join(text.split())
