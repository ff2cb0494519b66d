import subprocess
import sys
from pathlib import Path

PROGRAM = """
from api import Model, Resource, Status
from controller import Context

class Spec(Model):
    a: int = 0
    b: int

class Counted(Status):
    count: int = 0

class Thing(Resource, group="example.com", version="v1"):
    spec: Spec
    status: Counted = Counted()

async def reconcile(thing: Thing, ctx: Context) -> None:
    thing.replace(spec=thing.spec.replace(a=1)).spec.b + 1
    await ctx.set_status(thing, thing.status.replace(count=1, conditions=()))
    Spec(a=1)  # Missing named argument "b"
    Spec(1, b=2)  # Too many positional arguments
    thing.spec.a = 2  # read-only
    thing.replace(misspelt=1)  # Unexpected keyword argument "misspelt"
    thing.spec.replace(a="1")  # incompatible type "str"
    await ctx.set_status(thing, Status())  # The status of Thing is
    await ctx.set_status(status=thing.spec, obj=thing)  # The status of Thing is
"""


def test_mypy_refuses_just_the_mistakes(tmp_path):
    (file := tmp_path / "thing.py").write_text(PROGRAM)
    command = [sys.executable, "-m", "mypy", "--no-error-summary", f"--cache-dir={tmp_path}", file]
    output = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    errors = [line.split(":", 2)[1:] for line in output.stdout.splitlines() if ": error:" in line]
    expected = {
        n: line.split("# ")[1] for n, line in enumerate(PROGRAM.split("\n"), 1) if "# " in line
    }
    assert [int(number) for number, _ in errors] == [*expected], output.stdout
    assert [text for number, text in errors if expected[int(number)] not in text] == []
