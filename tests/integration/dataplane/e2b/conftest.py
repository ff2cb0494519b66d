import os

import pytest

from tests.support import BIN
from tests.support.e2b import team_in


@pytest.fixture(autouse=True)
def _sandboxes_python(monkeypatch, tmp_path):
    """Each sandboxd inherits these. This Python has ipykernel."""
    monkeypatch.setenv("PATH", f"{BIN}:{os.defpath}")
    monkeypatch.setenv("HOME", str(tmp_path))


@pytest.fixture
async def team(env):
    async with team_in(env) as made:
        made.api = await made.add_replica()
        yield made
