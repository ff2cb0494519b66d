"""`api` and `controller` load their names lazily."""

import ast
import importlib
import subprocess
import sys
from pathlib import Path

import pytest


@pytest.mark.parametrize("name", ["api", "controller"])
def test_each_public_name_is_what_type_checkers_are_told(name):
    package = importlib.import_module(name)
    declared = {
        alias.name: getattr(importlib.import_module(node.module), alias.name)
        for node in ast.walk(ast.parse(Path(package.__file__).read_text()))
        if isinstance(node, ast.ImportFrom) and node.module != "typing"
        for alias in node.names
    }
    assert {each: getattr(package, each) for each in package.__all__} == declared
    assert not hasattr(package, "Missing")


def test_the_framework_loads_no_sandbox_kind():
    program = """
import sys
from api import Client, ConfigMap, Resource, crd_for
from controller import Context, Controller, Manager, child_of, report_not_ready, slow_start
print([name for name in sys.modules if name.startswith("api.sandboxes")])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
