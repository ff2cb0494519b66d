"""Descriptions for `kubectl explain`, from the docstrings of classes and their fields."""

import ast
import functools
import inspect
import itertools
import textwrap


def class_description(model: type) -> str:
    return _one_line(model.__dict__.get("__doc__") or "")


def field_descriptions(model: type) -> dict[str, str]:
    """Python drops the string that follows a field, so read it from the source."""
    descriptions = {}
    for base in reversed(model.__mro__):
        for field, following in itertools.pairwise(_statements(base)):
            match field, following:
                case ast.AnnAssign(ast.Name(name)), ast.Expr(ast.Constant(str(text))):
                    descriptions[name] = _one_line(text)
    return descriptions


@functools.cache  # each look parses the whole file
def _statements(model: type) -> list[ast.stmt]:
    try:
        definition = ast.parse(textwrap.dedent(inspect.getsource(model))).body[0]
    except (OSError, TypeError, SyntaxError):  # built in, or typed at a prompt
        return []
    return definition.body if isinstance(definition, ast.ClassDef) else []


def _one_line(text: str) -> str:
    return " ".join(text.split())
