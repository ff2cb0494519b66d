"""Kubernetes quantities, such as 500m and 2Gi, and the quota refusals that name them."""

import contextlib
import re
from decimal import Decimal
from typing import NamedTuple

EXCEEDED = "exceeded quota: "

_AMOUNTS = re.compile(EXCEEDED + r"\S+, requested: (\S+), used: \S+, limited: ([^\s;]+)")
_SUFFIXES = {
    **{s: Decimal(1000) ** power for power, s in enumerate([*"num", "", *"kMGTPE"], -3)},
    **{f"{s}i": Decimal(1024) ** power for power, s in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(
    rf"([-+]?(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]+)?)({'|'.join(_SUFFIXES)})"
)
_LARGEST = Decimal(2**63 - 1)


def parse_quantity(amount: object) -> Decimal:
    """Raises ValueError or ArithmeticError. As in Kubernetes, none is larger than an int64."""
    # The official client can do this too, but importing it takes 18 MiB.
    if (found := _QUANTITY.fullmatch(str(amount).strip())) is None:
        raise ValueError(f"{str(amount)[:40]!r} is not a quantity, such as 500m or 2Gi")
    return max(-_LARGEST, min(_LARGEST, Decimal(found[1]) * _SUFFIXES[found[2]]))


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
