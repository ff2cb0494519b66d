"""Runs one job. Its outcome is JSON, in the termination message and on the log's last line."""

import argparse
import contextlib
import json
import re
import signal
import sys
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from dataplane.archiver.archives import Archives
from dataplane.archiver.failure import Failure
from dataplane.archiver.settings import read_storage

_FAMILY = r"[a-z0-9][-a-z0-9.]{0,62}"
_LONGEST_MESSAGE = 600  # a termination message has 4 KiB, and an escape takes up to 6 bytes
_ONLY_LOGGED = ("content", "archives")


def main(arguments: Sequence[str] | None = None) -> int:
    options = _parser().parse_args(arguments)
    signal.signal(signal.SIGTERM, _stop)  # as process 1, it would ignore that
    archives = None
    try:
        archives = Archives(read_storage(options.root / "secret", options.namespace), options.root)
        outcome = _run(archives, options)
    except Failure as failure:
        untouched = not (archives and archives.has_written)
        message = str(failure).encode("ascii", "backslashreplace").decode()[:_LONGEST_MESSAGE]
        outcome = {"reason": failure.reason, "message": message, "untouched": untouched}
    brief = {name: value for name, value in outcome.items() if name not in _ONLY_LOGGED}
    with contextlib.suppress(OSError):
        options.outcome_file.write_text(json.dumps(brief))
    print(json.dumps(outcome), flush=True)
    return int("reason" in outcome)


def _run(archives: Archives, options: argparse.Namespace) -> dict[str, Any]:
    match options.verb:
        case "check":
            archives.check(options.family)
            return {}
        case "save":
            return archives.save(options.archive, options.swept)
        case "amend":
            return archives.amend(options.archive)
        case "restore":
            return archives.restore(options.archive, options.snapshot)
        case "describe":
            return archives.describe(options.archive)
        case "list":
            return {"archives": list(archives.catalogue())}
    return {"removed": archives.sweep(options.family, options.swept, options.through)}


def _stop(*_: object) -> None:
    sys.exit(128 + signal.SIGTERM)


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="sandbox-archiver", description=__doc__)
    parser.add_argument("--namespace", required=True)
    parser.add_argument("--root", type=Path, default=Path("/archive"))
    parser.add_argument("--outcome-file", type=Path, default=Path("/dev/termination-log"))
    archive = _matching(rf"{_FAMILY}/[1-9][0-9]*")
    takes: dict[str, dict[str, Callable[[str], object]]] = {
        "check": {"family": _matching(_FAMILY)},
        "save": {"archive": archive, "swept": int},
        "amend": {"archive": archive},
        "restore": {"archive": archive, "snapshot": _matching("[0-9a-f]{64}")},
        "describe": {"archive": archive},
        "remove": {"family": _matching(_FAMILY), "swept": int, "through": int},
        "list": {},
    }
    verbs = parser.add_subparsers(dest="verb", required=True)
    for verb, parameters in takes.items():
        command = verbs.add_parser(verb)
        for name, kind in parameters.items():
            command.add_argument(name, type=kind)
    return parser


def _matching(pattern: str) -> Callable[[str], str]:
    def checked(text: str) -> str:
        if not re.fullmatch(pattern, text):
            raise argparse.ArgumentTypeError(f"must match {pattern}")
        return text

    return checked


if __name__ == "__main__":
    sys.exit(main())
