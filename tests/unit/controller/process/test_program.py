"""Every program reads its command line in the same way."""

import asyncio
import gc
import importlib
import tomllib
import weakref

import pytest

from controller.process import program
from controller.process.flags import Flag, FlagTable, UsageError, integer
from dataplane.archiver import main as archiver
from tests.support import ROOT

SCRIPTS = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["scripts"]
PROGRAMS = [name for name, entry in SCRIPTS.items() if not entry.startswith("sandboxctl")]
FLAGS = FlagTable(
    "example",
    {"Flags": [Flag("size", integer, "1", variable="SIZE"), Flag("rules", str, "", once=True)]},
    operands="COMMAND",
)


@pytest.mark.parametrize("program", PROGRAMS)
def test_help_version_and_usage_errors(program, capsys):
    main = importlib.import_module(SCRIPTS[program].partition(":")[0]).main
    assert main(["--help"]) == 0
    assert capsys.readouterr().out.startswith(f"Usage: {program} ")
    assert main(["--version"]) == 0
    assert capsys.readouterr().out.startswith(f"{program}, version v")
    assert main(["--colour=red"]) == 2
    assert capsys.readouterr().err == f"{program}: unknown flag --colour. See --help.\n"


@pytest.mark.parametrize(
    ("arguments", "given", "operands"),
    [
        (["--size", "2", "ls", "--size=3", "--help"], {"size": "2"}, ["ls", "--size=3", "--help"]),
        (["-size=2", "--", "-x", "--"], {"size": "2"}, ["-x", "--"]),
        (["--rules", "ls"], {"rules": "ls"}, ()),
    ],
)
def test_the_flags_end_at_the_first_operand(arguments, given, operands):
    assert FLAGS.parse(arguments) == (given, operands, False)


@pytest.mark.parametrize("repeat", [["--rules=b"], ["-rules", "b"], ["--rules="]])
def test_a_flag_that_may_be_given_once_cannot_be_replaced(repeat):
    with pytest.raises(UsageError, match="give --rules once"):
        FLAGS.parse(["--rules=a", *repeat])


def test_a_flag_wins_over_its_variable_and_that_over_the_default(monkeypatch):
    monkeypatch.setenv("SIZE", "")
    assert FLAGS.read({})["size"] == 1
    monkeypatch.setenv("SIZE", "2")
    assert (FLAGS.read({})["size"], FLAGS.read({"size": "3"})["size"]) == (2, 3)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ("list", "--namespace is required"),
        ("--namespace=a", "expected one of the verbs"),
        ("--namespace=a save a/1", "expected save ARCHIVE SWEPT"),
        ("--namespace=a describe ../a/1", "ARCHIVE must match"),
    ],
)
def test_the_archiver_checks_its_operands(arguments, text, capsys):
    assert archiver.main(arguments.split()) == 2
    assert text in capsys.readouterr().err


async def test_a_cycle_that_died_old_is_collected(monkeypatch):
    monkeypatch.setattr(program, "_FULL_COLLECTION_SECONDS", 0)
    cycle = asyncio.Event()
    cycle.itself = cycle
    weakref.finalize(cycle, (freed := asyncio.Event()).set)
    gc.collect()
    del cycle
    collecting = asyncio.create_task(program.collect_cycles(lambda: True))
    await asyncio.wait_for(freed.wait(), 5)
    collecting.cancel()
