"""`api` and `controller` load their names lazily."""

import importlib
import subprocess
import sys

import pytest


@pytest.mark.parametrize("name", ["api", "controller"])
def test_each_public_name_loads(name):
    package = importlib.import_module(name)
    assert len([getattr(package, each) for each in package.__all__]) > 20
    assert not hasattr(package, "Missing")


def test_the_framework_loads_no_sandbox_kind():
    program = """
import sys
from api import Client, ConfigMap, Resource, crd_for
from controller import Context, Controller, Manager, child_of, report_not_ready, slow_start
print([name for name in sys.modules if name.startswith("api.sandboxes")])
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == "[]\n"
