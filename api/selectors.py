"""Label selectors, validated so that a user's text can never become selector syntax."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Self

_NAME = re.compile(r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?")
_DOMAIN = re.compile(r"[a-z0-9]([-a-z0-9]*[a-z0-9])?(\.[a-z0-9]([-a-z0-9]*[a-z0-9])?)*")
_NAME_RULE = "at most 63 letters, digits, '-', '_' or '.', with a letter or digit at each end"

_TERM = re.compile(
    r"""\s*(?:
        !\s*(?P<absent>[^\s,=!()]+)
      | (?P<key>[^\s,=!()]+)
        (?: \s*(?P<sign>==?|!=)\s*(?P<value>[^\s,=!()]*)
          | \s+(?P<word>in|notin)\s*\((?P<values>[^()]*)\) )?
    )\s*(?:,(?!\s*\Z)|\Z)""",
    re.VERBOSE,
)


def is_object_name(name: str) -> bool:
    return len(name) <= 253 and _DOMAIN.fullmatch(name) is not None


def is_namespace_name(name: str) -> bool:
    return len(name) <= 63 and "." not in name and is_object_name(name)


@functools.lru_cache(maxsize=256)
def label_key_fault(key: str) -> str | None:
    """Say why `key` cannot name a label or annotation, or None if it can."""
    domain, slash, name = key.rpartition("/")
    if slash and not is_object_name(domain):
        return "the part before '/' must be a lower-case DNS name of at most 253 characters"
    return None if _NAME.fullmatch(name) else f"the name must be {_NAME_RULE}"


def label_value_fault(value: str) -> str | None:
    return None if not value or _NAME.fullmatch(value) else f"a value must be {_NAME_RULE}"


@dataclass(frozen=True, order=True)
class _Requirement:
    key: str
    values: tuple[str, ...] = ()  # none: any value will do
    negated: bool = False

    def __post_init__(self) -> None:
        if fault := label_key_fault(self.key):
            raise ValueError(f"invalid label key {self.key!r}: {fault}")
        for value in self.values:
            if fault := label_value_fault(value):
                raise ValueError(f"invalid label value {value!r}: {fault}")

    def matches(self, labels: Mapping[str, str]) -> bool:
        found = labels.get(self.key) in self.values if self.values else self.key in labels
        return found != self.negated

    def __str__(self) -> str:
        if not self.values:
            return f"!{self.key}" if self.negated else self.key
        if len(self.values) == 1:
            return f"{self.key}{'!=' if self.negated else '='}{self.values[0]}"
        return f"{self.key} {'notin' if self.negated else 'in'} ({','.join(self.values)})"


@dataclass(frozen=True)
class Selector:
    """Chooses objects by label. The empty selector matches everything."""

    _requirements: tuple[_Requirement, ...] = ()

    @classmethod
    def of(cls, labels: Mapping[str, str]) -> Self:
        """Match objects that have all of these labels."""
        return cls(tuple(sorted(_Requirement(key, (value,)) for key, value in labels.items())))

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read kubectl's syntax, such as `app=web,tier in (a,b),!canary`."""
        requirements, position, text = [], 0, text.strip()
        while position < len(text):
            term = _TERM.match(text, position)
            if term is None:
                raise ValueError(f"invalid label selector {text!r} at character {position + 1}")
            requirements.append(_requirement(term))
            position = term.end()
        return cls(tuple(sorted(requirements)))

    @classmethod
    def of_expressions(cls, expressions: Iterable[tuple[str, str, Iterable[str]]]) -> Self:
        # For LabelSelector: each has a key, an operator and values.
        return cls(tuple(sorted(_expression(*expression) for expression in expressions)))

    def matches(self, labels: Mapping[str, str]) -> bool:
        """Whether an object with these labels is chosen."""
        return all(requirement.matches(labels) for requirement in self._requirements)

    def __str__(self) -> str:
        return ",".join(map(str, self._requirements))


EVERYTHING = Selector()


def _requirement(term: re.Match[str]) -> _Requirement:
    if term["absent"]:
        return _Requirement(term["absent"], negated=True)
    if term["sign"]:
        return _Requirement(term["key"], (term["value"],), term["sign"] == "!=")
    if term["word"]:
        values = sorted({value.strip() for value in term["values"].split(",")})
        return _Requirement(term["key"], tuple(values), term["word"] == "notin")
    return _Requirement(term["key"])


def _expression(key: str, operator: str, values: Iterable[str]) -> _Requirement:
    listed = tuple(sorted(set(values)))
    if operator not in ("In", "NotIn", "Exists", "DoesNotExist"):
        raise ValueError(f"invalid label selector: {operator!r} is not an operator")
    if bool(listed) != operator.endswith("In"):
        raise ValueError(
            f"invalid label selector: {operator} {'takes no' if listed else 'needs'} values"
        )
    return _Requirement(key, listed, operator in ("NotIn", "DoesNotExist"))
