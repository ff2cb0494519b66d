"""What can be checked of the Dockerfile without building it."""

import re
from importlib import metadata

from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from sandboxctl.local.image import CONTROL_DEPENDENCIES, RUNTIME_DEPENDENCIES
from tests.support import ROOT

DOCKERFILE = (ROOT / "Dockerfile").read_text()


def with_all_they_need(names):
    needed = {canonicalize_name(name) for name in names}
    for name in names:
        requirements = map(Requirement, metadata.requires(name) or ())
        applying = [
            r.name for r in requirements if not r.marker or r.marker.evaluate({"extra": ""})
        ]
        needed |= with_all_they_need(applying)
    return needed


def test_it_removes_nothing_that_the_controller_or_the_router_needs():
    removed = set(re.search(r"/app/bin/pip uninstall --yes (.*)", DOCKERFILE)[1].split())
    assert "click" in removed
    assert removed & with_all_they_need(CONTROL_DEPENDENCIES) == set()


def test_it_gives_sandboxd_what_the_local_image_does():
    assert f" {' '.join(RUNTIME_DEPENDENCIES)} \\\n" in DOCKERFILE
