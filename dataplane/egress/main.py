"""`sandbox-egress`. Exit codes: 0 stopped, 1 could not start, 2 bad usage."""

import sys
from collections.abc import Sequence

from api.sandboxes.egress import GATEWAY
from dataplane.egress.server import Gateway
from dataplane.egress.settings import SECTIONS, read_settings
from dataplane.program import run_program


def main(arguments: Sequence[str] | None = None) -> int:
    return run_program(GATEWAY, SECTIONS, read_settings, Gateway, arguments)


if __name__ == "__main__":
    sys.exit(main())
