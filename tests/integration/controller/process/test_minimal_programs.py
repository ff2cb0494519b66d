"""sandboxd's image has few packages, and every sandbox waits for its imports."""

import sys

import pytest

from tests.support import run

START = """
import sys
from dataplane.{}.main import main
main({!r})
print(*sys.modules)
"""
HEAVY = {"api.model", "controller.runtime", "kubernetes", "prometheus_client", "structlog"}


@pytest.mark.parametrize(
    ("program", "arguments"),
    [
        ("sandboxd", "--root-dir={0} --http-port=0 --rest-port=0 --grpc-port=0 true"),
        ("archiver", "--namespace=a --root={0} --outcome-file={0}/outcome list"),
    ],
)
async def test_they_load_no_library_of_the_control_plane(program, arguments, tmp_path):
    ran = await run(sys.executable, "-c", START.format(program, arguments.format(tmp_path).split()))
    loaded = set(ran.out.split())
    assert "controller.process.program" in loaded, ran
    assert loaded & HEAVY == set()
