"""Runs one job. Its outcome is JSON, in the termination message and on the log's last line."""

import contextlib
import json
import re
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from controller.process.flags import CommandLine, Flag, FlagTable, UsageError, boolean
from controller.process.program import run_program
from dataplane.archiver import Failure
from dataplane.archiver.archives import Archives
from dataplane.archiver.storage import read_storage

_FAMILY = r"[a-z0-9][-a-z0-9.]{0,62}"
_LONGEST_MESSAGE = 600  # a termination message has 4 KiB, and an escape takes up to 6 bytes
_ONLY_LOGGED = ("content", "archives")
# The operands that each verb takes, and the pattern that each must match.
_VERBS = {
    "check": ("FAMILY",),
    "save": ("ARCHIVE", "SWEPT"),
    "amend": ("ARCHIVE",),
    "restore": ("ARCHIVE", "SNAPSHOT"),
    "describe": ("ARCHIVE",),
    "remove": ("FAMILY", "SWEPT", "THROUGH"),
    "list": (),
}
_PATTERNS = {
    "FAMILY": _FAMILY,
    "ARCHIVE": rf"{_FAMILY}/[1-9][0-9]*",
    "SNAPSHOT": "[0-9a-f]{64}",
    **dict.fromkeys(("SWEPT", "THROUGH"), "-?[0-9]+"),
}

FLAGS = FlagTable(
    "sandbox-archiver",
    {
        "Flags": (
            Flag("namespace", str, "", "The namespace whose archives it works on; required"),
            Flag("root", Path, "/archive", "Where the Secret and the volumes are mounted"),
            Flag("outcome-file", Path, "/dev/termination-log", "Where to write the outcome"),
            Flag("adopt-files", boolean, "false", "Let one other user's files become this user's"),
        )
    },
    operands="VERB [OPERAND ...]",
    description="Runs one job in an archiver pod: "
    + ", ".join(f"`{' '.join((verb, *names))}`" for verb, names in _VERBS.items())
    + ". It exits 1 if the job fails.",
)


def main(arguments: Sequence[str] | None = None) -> int:
    return run_program(FLAGS, _run_job, arguments, minimal=True)


def _run_job(command_line: CommandLine) -> int:
    options, archives = FLAGS.read(command_line.given), None
    if not options["namespace"]:
        raise UsageError("--namespace is required")
    _check_operands(*command_line.operands)
    try:
        storage = read_storage(options["root"] / "secret", options["namespace"])
        archives = Archives(storage, options["root"], adopt_files=options["adopt-files"])
        outcome = _run_verb(archives, command_line.operands)
    except Failure as failure:
        untouched = not (archives and archives.has_written)
        message = str(failure).encode("ascii", "backslashreplace").decode()[:_LONGEST_MESSAGE]
        outcome = {"reason": failure.reason, "message": message, "untouched": untouched}
        outcome |= failure.details
    brief = {name: value for name, value in outcome.items() if name not in _ONLY_LOGGED}
    with contextlib.suppress(OSError):
        options["outcome-file"].write_text(json.dumps(brief))
    print(json.dumps(outcome), flush=True)
    return int("reason" in outcome)


def _check_operands(verb: str = "", *operands: str) -> None:
    if verb not in _VERBS:
        raise UsageError(f"expected one of the verbs {', '.join(_VERBS)}")
    if len(operands) != len(_VERBS[verb]):
        raise UsageError(f"expected {' '.join((verb, *_VERBS[verb]))}")
    for name, text in zip(_VERBS[verb], operands, strict=True):
        if not re.fullmatch(_PATTERNS[name], text):
            raise UsageError(f"{name} must match {_PATTERNS[name]}")


def _run_verb(archives: Archives, operands: Sequence[str]) -> dict[str, Any]:
    match operands:
        case ["check", family]:
            archives.check(family)
            return {}
        case ["save", archive, swept]:
            return archives.save(archive, int(swept))
        case ["amend", archive]:
            return archives.amend(archive)
        case ["restore", archive, snapshot]:
            return archives.restore(archive, snapshot)
        case ["describe", archive]:
            return archives.describe(archive)
        case ["remove", family, swept, through]:
            return {"removed": archives.sweep(family, int(swept), int(through))}
    return {"archives": list(archives.catalogue())}


if __name__ == "__main__":
    sys.exit(main())
