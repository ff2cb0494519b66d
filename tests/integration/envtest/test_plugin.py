"""The pytest plugin is loaded wherever the package is installed."""

import sys

from tests.support import run


async def test_it_leaves_a_project_with_modules_of_our_names_alone(tmp_path):
    for name in ("api", "controller"):
        (tmp_path / f"{name}.py").write_text("THEIRS = True\n")
    (tmp_path / "test_theirs.py").write_text(
        "import api, controller\n"
        "def test_theirs(pytestconfig):\n"
        "    assert pytestconfig.pluginmanager.has_plugin('envtest')\n"
        "    assert api.THEIRS and controller.THEIRS\n"
    )
    for start in (("-m", "pytest"), ("-I", "-m", "pytest")):  # with and without the working folder
        ran = await run(sys.executable, *start, "-q", cwd=tmp_path)
        assert (ran.code, "1 passed" in ran.out) == (0, True), ran
