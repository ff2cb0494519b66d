"""What a pool's annotations ask for: a size that follows demand, and limits on its claims' lives.

Each reader raises ValueError, with a sentence for the pool's author.
"""

import difflib
import re
from collections.abc import Mapping
from datetime import timedelta
from typing import NamedTuple

from api.clock import time_span
from api.sandboxes import names
from api.sandboxes.idle import UNIT_SECONDS

_SCALE_DOWN_AFTER = timedelta(minutes=10)
_TERM = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)([smhd])"
_PREFIX = f"{names.OUR_GROUP}/"
_OPTIONS = [
    key.removeprefix(_PREFIX)
    for key in (
        names.MIN_REPLICAS,
        names.MAX_REPLICAS,
        names.SCALE_DOWN_AFTER,
        names.DEFAULT_TTL,
        names.MAX_TTL,
    )
]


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


def fault_in(annotations: Mapping[str, str]) -> str:
    """Of a pool's options. Empty if they have none."""
    for key in annotations:
        if meant := _option_meant_by(key, annotations):
            return f"{key} means nothing; did you mean {_PREFIX}{meant}"
    try:
        autoscaling_in(annotations)
        time_to_live_in(annotations)
    except ValueError as error:
        return str(error)
    return ""


def _option_meant_by(key: str, annotations: Mapping[str, str]) -> str:
    """Under another prefix only the exact name counts, since other tools have similar ones."""
    prefix, _, name = key.rpartition("/")
    if prefix != names.OUR_GROUP:
        is_ours = name in _OPTIONS and (not prefix or prefix.endswith("agents.x-k8s.io"))
        return name if is_ours and _PREFIX + name not in annotations else ""
    if name in _OPTIONS:
        return ""
    least_likeness = 0 if name.lower().endswith("ttl") else 0.75
    return "".join(difflib.get_close_matches(name.lower(), _OPTIONS, 1, least_likeness))


def _count(annotations: Mapping[str, str], key: str) -> int | None:
    if (text := annotations.get(key)) is None:
        return None
    if not re.fullmatch("[0-9]{1,9}", text.strip()):
        raise ValueError(f"{key} is {text[:40]!r}, and must be a whole number such as 20")
    return int(text)


def _span(annotations: Mapping[str, str], key: str) -> timedelta | None:
    if (text := annotations.get(key)) is None:
        return None
    terms = re.findall(_TERM, text) if re.fullmatch(f"({_TERM}){{1,4}}", text.strip()) else ()
    if not (seconds := sum(float(number) * UNIT_SECONDS[unit] for number, unit in terms)):
        raise ValueError(f"{key} is {text[:40]!r}, and must be a time such as 30s, 1h30m or 7d")
    return time_span(seconds)
