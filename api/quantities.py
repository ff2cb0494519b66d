"""Kubernetes quantities, such as 500m and 2Gi."""

from decimal import Decimal
from typing import Any


def parse_quantity(amount: object) -> Decimal:
    """Raises ValueError or ArithmeticError."""
    from kubernetes.utils import quantity  # slow to import, and seldom needed

    parsers: Any = quantity
    return Decimal(parsers.parse_quantity(amount))
