"""Runs an `Operator` as a process of a campaign, where SIGUSR1 blocks its event loop."""

import importlib
import json
import runpy
import signal
import sys
import time
from pathlib import Path

from controller import Operator

_PAST_THE_LEASE_SECONDS = 20


def command_for(operator: Operator) -> list[str]:
    """Its flags go after this."""
    # A module comes before those that import it, and the running script only if no other has it.
    for name, module in sorted(sys.modules.items(), key=lambda entry: entry[0] == "__main__"):
        for attribute, value in [*getattr(module, "__dict__", {}).items()]:
            if value is operator:
                script = str(Path(module.__file__ or "").absolute()) if name == "__main__" else ""
                paths = [str(Path(each).absolute()) for each in sys.path]
                return [
                    sys.executable,
                    "-m",
                    __name__,
                    json.dumps([name, script, attribute, paths]),
                ]
    raise ValueError(f"a process cannot import the operator {operator.name}: make it a global")


def block_on_signal() -> None:
    signal.signal(signal.SIGUSR1, lambda *_: time.sleep(_PAST_THE_LEASE_SECONDS))


def main(where: str, *flags: str) -> None:
    module, script, attribute, sys.path[:] = json.loads(where)
    block_on_signal()
    names = runpy.run_path(script) if script else vars(importlib.import_module(module))
    names[attribute].main(flags)


if __name__ == "__main__":
    main(*sys.argv[1:])
