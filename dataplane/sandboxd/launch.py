"""A command as a caller gives it, and the process that it becomes."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

SHELL = "/bin/sh"


@dataclass(frozen=True)
class Command:
    arguments: Sequence[str]
    env: Mapping[str, str] = field(default_factory=dict)
    cwd: str = ""


# Takes a command whose folder is absolute and checked, and gives one with all its variables.
Launcher: TypeAlias = Callable[[Command], Command]


def take_prefixed_variables(prefix: str) -> dict[str, str]:
    """Remove them from our own environment, and return them without the prefix."""
    names = [name for name in os.environ if prefix and name.startswith(prefix) and name != prefix]
    return {name.removeprefix(prefix): os.environ.pop(name) for name in names}


def natively(command: Command) -> Command:
    return Command(command.arguments, {**os.environ, **command.env}, command.cwd)
