"""Every program's flags: one table, from which come the parser, --help and docs/flags.md.

The syntax is Go's, so that existing manifests work unchanged.
"""

import difflib
import ipaddress
import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from api.errors import SetupError
from api.selectors import is_namespace_name

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})"
_LONGEST_SECONDS = 9.2e9  # what Go's type can hold
_BOOLEANS = dict.fromkeys(["1", "t", "T", "true", "True", "TRUE"], True) | dict.fromkeys(
    ["0", "f", "F", "false", "False", "FALSE"], False
)


class UsageError(Exception):
    """A flag is unknown, or its value cannot be read. The program exits 2."""


def boolean(text: str) -> bool:
    if text not in _BOOLEANS:
        raise ValueError("expected true or false")
    return _BOOLEANS[text]


def duration(text: str) -> float:
    """Seconds, from text such as `250ms`, `1h30m` or `0`."""
    if not re.fullmatch(rf"[-+]?(0|({_TERM})+)", text):
        raise ValueError("expected a duration such as 250ms, 10s or 1h30m")
    seconds = float(sum(float(number) * _UNITS[unit] for number, unit in re.findall(_TERM, text)))
    if seconds > _LONGEST_SECONDS:
        raise ValueError("expected a duration under 290 years")
    return -seconds if text.startswith("-") else seconds


def integer(text: str) -> int:
    if not re.fullmatch(r"[-+]?[0-9]{1,18}", text):
        raise ValueError("expected a whole number")
    return int(text)


def number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        raise ValueError("expected a number") from None


def items(text: str) -> list[str]:
    return re.findall(r"[^,\s]+", text)


def networks(text: str) -> tuple[str, ...]:
    return tuple(str(ipaddress.ip_network(item)) for item in items(text))


@dataclass(frozen=True)
class Bound:
    """A limit on a flag's value. A value that can be read but breaks it is a SetupError."""

    holds: Callable[[Any], bool]
    description: str


POSITIVE = Bound(lambda value: value > 0, "above 0")
NOT_NEGATIVE = Bound(lambda value: 0 <= value < math.inf, "finite and at least 0")
NAMESPACE = Bound(lambda name: not name or is_namespace_name(name), "the name of one namespace")


def one_of(*choices: str) -> Bound:
    return Bound(choices.__contains__, f"{', '.join(choices[:-1])} or {choices[-1]}")


@dataclass(frozen=True)
class Flag:
    """One row of a FlagTable. `read` turns text into the value, or raises ValueError."""

    name: str
    read: Callable[[str], Any]
    default: str
    meaning: str = ""
    bound: Bound | None = None
    setting: str = ""
    """The field of the controller's Settings that it fills."""
    variable: str = ""
    """The environment variable that sets it when the command line does not."""
    once: bool = False
    """Whether a repeat is an error. Otherwise the last repeat wins."""

    def value(self, text: str) -> Any:
        try:
            return self.read(text)
        except ValueError as error:
            raise UsageError(f"invalid value {text!r} for --{self.name}: {error}") from None

    def checked(self, text: str) -> Any:
        value = self.value(text)
        if self.bound and not self.bound.holds(value):
            raise SetupError(f"--{self.name} is {text!r}", f"It must be {self.bound.description}.")
        return value


_VERSION = Flag("version", boolean, "false", "Print the version and exit")


class CommandLine(NamedTuple):
    given: Mapping[str, str]
    """The text of each flag that was given, by the flag's name."""
    operands: Sequence[str] = ()
    asks_for_help: bool = False


class FlagTable(dict[str, Flag]):
    """A program's flags by name, in titled sections. Every program also takes --help and --version.

    `ignored` flags are accepted but not listed. If the program takes arguments after its flags,
    `operands` shows their form, and `description` explains them.
    """

    def __init__(
        self,
        program: str,
        sections: Mapping[str, Sequence[Flag]],
        *,
        ignored: Sequence[Flag] = (),
        operands: str = "",
        description: str = "",
    ) -> None:
        self.program, self.sections, self.ignored = program, sections, ignored
        self.operands, self.description = operands, description
        self.update({flag.name: flag for flags in (*sections.values(), ignored) for flag in flags})

    def parse(self, arguments: Sequence[str]) -> CommandLine:
        """Raises UsageError. The flags end at `--` or at the first operand."""
        given: dict[str, str] = {}
        rest = iter(arguments)
        for argument in rest:
            if argument in ("-h", "--h", "-help", "--help"):
                return CommandLine(given, asks_for_help=True)
            if self.operands and (argument == "--" or not argument.startswith("-")):
                return CommandLine(given, [*rest] if argument == "--" else [argument, *rest])
            flag, text = self._split(argument)
            if text is None:
                text = "true" if flag.read is boolean else next(rest, None)
            if text is None:
                raise UsageError(f"--{flag.name} needs a value")
            if flag.once and flag.name in given:
                raise UsageError(f"give --{flag.name} once")
            flag.value(text)
            given[flag.name] = text
        return CommandLine(given)

    def read(self, given: Mapping[str, str]) -> dict[str, Any]:
        """Each flag's checked value: what was given, or else its variable's, or its default."""
        return {
            name: flag.checked(given.get(name, os.environ.get(flag.variable) or flag.default))
            for name, flag in self.items()
        }

    def help(self) -> str:
        lines = [f"Usage: {self.program} [--version] [--flag=value ...] {self.operands}".rstrip()]
        if self.description:
            lines.append(f"\n{self.description}")
        for title, flags in self.sections.items():
            lines.append(f"\n{title}")
            for flag in flags:
                must = f". Must be {flag.bound.description}" if flag.bound else ""
                variable = f". ${flag.variable} sets it too" if flag.variable else ""
                lines.append(f"  --{flag.name}={flag.default}")
                lines.append(f"        {flag.meaning}{must}{variable}")
        return "\n".join(lines)

    def _split(self, argument: str) -> tuple[Flag, str | None]:
        if not (match := re.fullmatch(r"--?([^-=][^=]*)(?:=(.*))?", argument, re.DOTALL)):
            hint = "; write a boolean as --flag=false" if argument in _BOOLEANS else ""
            raise UsageError(f"unexpected argument {argument!r}{hint}")
        name, text = match.groups()
        known = {_VERSION.name: _VERSION, **self}
        if name not in known:
            close = difflib.get_close_matches(name, known, n=1)
            hint = f"; did you mean --{close[0]}" if close else ""
            raise UsageError(f"unknown flag --{name}{hint}")
        return known[name], text
