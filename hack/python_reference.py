"""docs/python-api.md, from the docstrings of the public names. A member with none is internal."""

import ast
import importlib
import itertools
import re
from collections.abc import Iterator
from importlib.util import resolve_name
from inspect import getsource
from pathlib import Path

from hack.reference import page, table

_PACKAGES = ("api", "controller", "envtest")
_MADE_FOR_YOU = ("Cache", "Context", "Proxy", "SimulatedNode", "Trial")
_INTRO = """\
Every name that `api`, `controller` and `envtest` export. The sandbox kinds are in [API](api.md),
with their fields in `snake_case`. [Kinds](kinds.md#use-a-built-in-kind) has the built-in ones.
Modules below these three are internal, apart from `api.kinds`, `api.mypy` and `envtest.faults`.
"""

_Function = ast.FunctionDef | ast.AsyncFunctionDef


def python_api_page() -> str:
    return page("Python API", _INTRO, *(part for name in _PACKAGES for part in _package(name)))


def _package(package: str) -> Iterator[str]:
    stub = Path(importlib.import_module(package).__file__ or "").with_suffix(".pyi")
    homes = {
        alias.name: resolve_name(f".{line.module}", package)
        for line in ast.parse(stub.read_text()).body
        if isinstance(line, ast.ImportFrom) and line.module and "sandboxes" not in line.module
        for alias in line.names
    }
    names = sorted(homes, key=str.lower)
    yield f"## {package}\n\n{', '.join(f'[{name}](#{name.lower()})' for name in names)}\n"
    for name in names:
        yield f"### {name}\n\n{_entry(name, homes[name])}"


def _entry(name: str, module: str) -> str:
    body = _statements(module)
    for node in body:
        if isinstance(node, ast.ClassDef) and node.name == name:
            return _class(node, body)
        if isinstance(node, _Function) and node.name == name:
            return f"```python\n{_signature(node, name)}\n```\n\n{_docstring(node)}\n"
        if isinstance(node, ast.ImportFrom) and name in (alias.name for alias in node.names):
            return _entry(name, node.module or "")
    described = {attribute: text for attribute, _, text in _attributes(body) if text}
    if name not in described:
        raise LookupError(f"{module}.{name} is public, so it needs a docstring")
    return f"{described[name]}\n"


def _statements(module: str) -> list[ast.stmt]:
    return ast.parse(getsource(importlib.import_module(module))).body


def _class(node: ast.ClassDef, module: list[ast.stmt]) -> str:
    parts, rows = [f"{_docstring(node)}\n"], dict[str, tuple[str, str]]()
    if node.name == "Settings":  # most of its fields are the command's own business
        return parts[0]
    bases = [ast.unparse(base).partition("[")[0] for base in node.bases]
    public = {name for package in _PACKAGES for name in importlib.import_module(package).__all__}
    if shown := [base for base in bases if base in {*public, "Exception"} - {"Model"}]:
        parts.append(f"Extends `{shown[0]}`.\n")
    inherited = [n for n in module if isinstance(n, ast.ClassDef) and n.name in {*bases} - public]
    for member in (statement for each in (*inherited, node) for statement in each.body):
        if isinstance(member, _Function) and member.name == "__init__":
            if node.name not in _MADE_FOR_YOU:
                parts.insert(0, f"```python\n{_signature(member, node.name)}\n```\n")
            rows |= {
                name: (f"`{name}`", text) for name, _, text in _attributes(member.body) if text
            }
        elif isinstance(member, _Function) and member.name[0] != "_" and ast.get_docstring(member):
            rows[member.name] = (f"`{_signature(member, member.name)}`", _docstring(member))
    fields = {
        name: (f"`{shape}`", text)
        for each in (*inherited, node)
        for name, shape, text in _attributes(each.body)
        if not name.startswith("_") and "ClassVar" not in shape and ":" in shape
    }
    cells = [
        tuple(" ".join(c.split()).replace("|", "\\|") for c in row)
        for row in (fields | rows).values()
    ]
    return "\n".join([*parts, table(("Member", "Meaning"), cells)] if cells else parts)


class _Unannotated(ast.NodeTransformer):
    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if ast.unparse(node.value) == "Annotated" and isinstance(node.slice, ast.Tuple):
            return node.slice.elts[0]
        return self.generic_visit(node)


def _attributes(body: list[ast.stmt]) -> Iterator[tuple[str, str, str]]:
    """Each assignment's name, its declaration, and the string that follows it, if one does."""
    for node, following in itertools.zip_longest(body, body[1:]):
        if isinstance(node, ast.AnnAssign | ast.Assign):
            target = node.target if isinstance(node, ast.AnnAssign) else node.targets[0]
            said = following.value if isinstance(following, ast.Expr) else None
            text = str(said.value) if isinstance(said, ast.Constant) else ""
            shape = ast.unparse(_Unannotated().visit(node))
            yield ast.unparse(target).removeprefix("self."), shape, text


def _docstring(node: ast.ClassDef | _Function) -> str:
    if not (text := ast.get_docstring(node)):
        raise LookupError(f"{node.name} is public, so it needs a docstring")
    return text


def _signature(node: _Function, name: str) -> str:
    returns = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    if "property" in map(ast.unparse, node.decorator_list):
        return name + returns.replace(" ->", ":")
    arguments = re.sub(r"^(self|cls)(, /)?(, |$)", "", ast.unparse(node.args))
    return (
        f"{'async ' if isinstance(node, ast.AsyncFunctionDef) else ''}{name}({arguments}){returns}"
    )
