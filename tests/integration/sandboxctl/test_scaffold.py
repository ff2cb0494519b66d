"""A scaffolded project works as it is, and the tutorial's text is its example's code."""

import re
import sys

import pytest

from tests.support import BIN, ROOT, assert_one_line, run

FLAGS = ("--kind=MailRelay", "--group=mail.example.com")


@pytest.mark.slow
async def test_a_new_projects_tests_types_and_campaign_pass(tmp_path):
    project = tmp_path / "mail-relay"
    assert (await run("sandboxctl", "scaffold", project, *FLAGS)).code == 0
    for command, said in (
        ([BIN / "pytest", "-q"], "2 passed"),
        ([BIN / "mypy"], "Success"),
        ([sys.executable, "-m", "mail_relay", "manifests", "--image=i"], "kind: Deployment"),
        ([sys.executable, "faults.py", "--only=kill@"], "2 distinct schedules passed and 0 failed"),
    ):
        ran = await run(*command, cwd=project)
        assert (ran.code, said in ran.out) == (0, True), ran


@pytest.mark.parametrize(
    ("folder", "flag", "cause"),
    [
        ("api", "", "Try api-operator"),
        ("operator", "", "Python has a use"),
        ("My App", "", "lower-case"),
        ("app", "--kind=relay", "cannot name a kind"),
        ("app", "--kind=Status", "imports a class"),
        ("app", '--group=a".com', "cannot name a group"),
        ("used", "", "not an empty folder"),
    ],
)
async def test_bad_input_writes_nothing(tmp_path, folder, flag, cause):
    (tmp_path / "used").mkdir()
    (mine := tmp_path / "used/README.md").write_text("mine")
    ran = await run("sandboxctl", "scaffold", tmp_path / folder, *FLAGS, *filter(None, [flag]))
    assert_one_line(ran, 1, cause)
    assert ([*tmp_path.rglob("*.*")], mine.read_text()) == ([mine], "mine")


def test_the_tutorials_code_is_in_the_example_that_the_tests_run():
    text = (ROOT / "docs/tutorial.md").read_text()
    blocks = re.findall(
        r"`([\w/]+\.(?:py|yaml))`[^\n]*:\n\n```(?:python|yaml)\n(.*?)```", text, re.S
    )
    assert len(blocks) == len(re.findall("```(?:python|yaml)", text)) > 5
    for file, code in blocks:
        assert (ROOT / "examples/cronjob" / file).read_text().endswith(code), file
