"""`sandbox-router`. Exit codes: 0 stopped, 1 could not start, 2 bad usage."""

import os
import sys
from collections.abc import Sequence

from dataplane.program import run_program
from dataplane.router.server import Router
from dataplane.router.settings import SECTIONS, read_settings

PROGRAM = "sandbox-router"


def main(arguments: Sequence[str] | None = None) -> int:
    return run_program(
        PROGRAM, SECTIONS, lambda given: read_settings(given, os.environ), Router, arguments
    )


if __name__ == "__main__":
    sys.exit(main())
