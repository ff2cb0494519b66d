"""Kubernetes quantities, such as 500m and 2Gi."""

from decimal import Decimal
from typing import Any

_LARGEST = Decimal(2**63 - 1)


def parse_quantity(amount: object) -> Decimal:
    """Raises ValueError or ArithmeticError. As in Kubernetes, none is larger than an int64."""
    from kubernetes.utils import quantity  # slow to import, and seldom needed

    parsers: Any = quantity
    return max(-_LARGEST, min(_LARGEST, Decimal(parsers.parse_quantity(amount))))
