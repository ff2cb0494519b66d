"""What a pool's annotations ask for: a size that follows demand, and limits on its claims' lives.

Each reader raises ValueError, with a sentence for the pool's author.
"""

import re
from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

from api.sandboxes import names
from api.sandboxes.idle import seconds_in

_SCALE_DOWN_AFTER = timedelta(minutes=10)


class Autoscaling(NamedTuple):
    min_replicas: int
    max_replicas: int
    scale_down_after: timedelta


class TimeToLive(NamedTuple):
    default: timedelta | None
    longest: timedelta | None


def autoscaling_in(annotations: Mapping[str, str]) -> Autoscaling | None:
    least, most = _count(annotations, names.MIN_REPLICAS), _count(annotations, names.MAX_REPLICAS)
    after = _span(annotations, names.SCALE_DOWN_AFTER)
    if most is None:
        if least is None and after is None:
            return None
        raise ValueError(f"a pool that sizes itself needs the annotation {names.MAX_REPLICAS}")
    if (least := min(1, most) if least is None else least) > most:
        raise ValueError(f"{names.MIN_REPLICAS} is above {names.MAX_REPLICAS}")
    return Autoscaling(least, most, after or _SCALE_DOWN_AFTER)


def time_to_live_in(annotations: Mapping[str, str]) -> TimeToLive:
    default, longest = _span(annotations, names.DEFAULT_TTL), _span(annotations, names.MAX_TTL)
    if default and longest and default > longest:
        raise ValueError(f"{names.DEFAULT_TTL} is above {names.MAX_TTL}")
    return TimeToLive(default, longest)


def _count(annotations: Mapping[str, str], key: str) -> int | None:
    if (text := annotations.get(key)) is None:
        return None
    if not re.fullmatch("[0-9]{1,9}", text.strip()):
        raise ValueError(f"{key} is {text[:40]!r}, and must be a whole number such as 20")
    return int(text)


def _span(annotations: Mapping[str, str], key: str) -> timedelta | None:
    if (text := annotations.get(key)) is None:
        return None
    if (seconds := seconds_in(text.strip())) is None:
        form = "a whole number and one unit, such as 30s, 90m, 12h or 7d"
        raise ValueError(f"{key} is {text[:40]!r}, and must be {form}")
    return timedelta(seconds=seconds)
