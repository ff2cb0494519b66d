"""What can be checked of the Dockerfile without building it. `make test-images` builds it."""

import tomllib

from packaging.requirements import Requirement

from sandboxctl.local.image import (
    CONTROL_DEPENDENCIES,
    INTERPRETER_DEPENDENCIES,
    RUNTIME_DEPENDENCIES,
)
from tests.support import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())
GROUPS = PROJECT["dependency-groups"]


def test_each_image_has_what_its_local_twin_has():
    assert tuple(GROUPS["control"]) == CONTROL_DEPENDENCIES
    assert tuple(GROUPS["runtime"]) == RUNTIME_DEPENDENCIES
    assert tuple(GROUPS["interpreter"]) == INTERPRETER_DEPENDENCIES


def test_the_groups_hold_only_what_the_project_depends_on():
    project = PROJECT["project"]
    extras = project["optional-dependencies"]
    declared = [*project["dependencies"], *extras["tracing"], *extras["interpreter"]]
    grouped = {name for group in GROUPS.values() for name in group}
    assert grouped < {Requirement(each).name for each in declared}
