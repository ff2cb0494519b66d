"""Kubernetes quantities, such as 500m and 2Gi, and the quota refusals that name them."""

import contextlib
import re
from decimal import Decimal
from typing import Any, NamedTuple

EXCEEDED = "exceeded quota: "

_AMOUNTS = re.compile(EXCEEDED + r"\S+, requested: (\S+), used: \S+, limited: ([^\s;]+)")
_LARGEST = Decimal(2**63 - 1)


def parse_quantity(amount: object) -> Decimal:
    """Raises ValueError or ArithmeticError. As in Kubernetes, none is larger than an int64."""
    from kubernetes.utils import quantity  # slow to import, and seldom needed

    parsers: Any = quantity
    return max(-_LARGEST, min(_LARGEST, Decimal(parsers.parse_quantity(amount))))


class Shortage(NamedTuple):
    resources: frozenset[str]
    """As the quota names them, such as `pods` or `limits.cpu`."""
    could_fit: bool
    """False if the object alone asks for more than the whole quota."""


def shortage_in(message: str) -> Shortage | None:
    """Read the API server's refusal of an object that does not fit a ResourceQuota."""
    if not (found := _AMOUNTS.search(message)):
        return None
    with contextlib.suppress(ValueError, ArithmeticError, KeyError):
        requested, limited = (
            dict(pair.split("=") for pair in amounts.split(",")) for amounts in found.groups()
        )
        fits = (parse_quantity(requested[r]) <= parse_quantity(limited[r]) for r in requested)
        return Shortage(frozenset(requested), all(fits))
    return None
