"""Flags as Go programs take them, so that existing manifests work unchanged."""

import difflib
import ipaddress
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from api import SetupError
from api.selectors import is_namespace_name

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "μs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_TERM = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(_UNITS)})"
_LONGEST_SECONDS = 9.2e9  # what Go's type can hold
_BOOLEANS = dict.fromkeys(["1", "t", "T", "true", "True", "TRUE"], True) | dict.fromkeys(
    ["0", "f", "F", "false", "False", "FALSE"], False
)


class UsageError(Exception):
    """A flag is unknown, or its value cannot be read."""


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
    holds: Callable[[Any], bool]
    description: str


POSITIVE = Bound(lambda value: value > 0, "above 0")
NOT_NEGATIVE = Bound(lambda value: 0 <= value < math.inf, "finite and at least 0")
NAMESPACE = Bound(lambda name: not name or is_namespace_name(name), "the name of one namespace")


def one_of(*choices: str) -> Bound:
    return Bound(choices.__contains__, f"{', '.join(choices[:-1])} or {choices[-1]}")


@dataclass(frozen=True)
class Flag:
    name: str
    read: Callable[[str], Any]
    default: str
    meaning: str = ""
    bound: Bound | None = None
    setting: str = ""
    """The field of Settings that it fills."""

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


def asks_for_help(arguments: Sequence[str]) -> bool:
    return bool({"-h", "--h", "-help", "--help"} & set(arguments))


def usage(program: str, sections: Mapping[str, Sequence[Flag]]) -> str:
    lines = [f"Usage: {program} [--flag=value ...]"]
    for title, flags in sections.items():
        lines.append(f"\n{title}")
        for flag in flags:
            must = f". Must be {flag.bound.description}" if flag.bound else ""
            lines.append(f"  --{flag.name}={flag.default}\n        {flag.meaning}{must}")
    return "\n".join(lines)


def split_arguments(arguments: Sequence[str], flags: Mapping[str, Flag]) -> dict[str, str]:
    """The text given for each flag. The last repeat wins."""
    given, rest = {}, iter(arguments)
    for argument in rest:
        if not (match := re.fullmatch(r"--?([^-=][^=]*)(?:=(.*))?", argument, re.DOTALL)):
            hint = "; write a boolean as --flag=false" if argument in _BOOLEANS else ""
            raise UsageError(f"unexpected argument {argument!r}{hint}")
        name, text = match.groups()
        if name not in flags:
            close = difflib.get_close_matches(name, flags, n=1)
            raise UsageError(
                f"unknown flag --{name}" + (f"; did you mean --{close[0]}" if close else "")
            )
        if text is None:
            text = "true" if flags[name].read is boolean else next(rest, None)
        if text is None:
            raise UsageError(f"--{name} needs a value")
        flags[name].value(text)
        given[name] = text
    return given
