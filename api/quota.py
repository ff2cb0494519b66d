"""Read the API server's refusal of an object that does not fit a ResourceQuota."""

import contextlib
import re
from typing import NamedTuple

from api.quantities import parse_quantity

EXCEEDED = "exceeded quota: "

_AMOUNTS = re.compile(EXCEEDED + r"\S+, requested: (\S+), used: \S+, limited: ([^\s;]+)")


class Shortage(NamedTuple):
    resources: frozenset[str]
    """As the quota names them, such as `pods` or `limits.cpu`."""
    could_fit: bool
    """False if the object alone asks for more than the whole quota."""


def shortage_in(message: str) -> Shortage | None:
    if not (found := _AMOUNTS.search(message)):
        return None
    with contextlib.suppress(ValueError, ArithmeticError, KeyError):
        requested, limited = (
            dict(pair.split("=") for pair in amounts.split(",")) for amounts in found.groups()
        )
        fits = (parse_quantity(requested[r]) <= parse_quantity(limited[r]) for r in requested)
        return Shortage(frozenset(requested), all(fits))
    return None
