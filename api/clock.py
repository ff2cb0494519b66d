"""Wall-clock time as the API writes it, and sums of times that cannot overflow."""

import contextlib
import re
from datetime import UTC, datetime, timedelta

# A day inside Python's range, so that they can be shown in any time zone.
EARLIEST = datetime(1, 1, 2, tzinfo=UTC)
LATEST = datetime(9999, 12, 30, tzinfo=UTC)

_LONGEST_SECONDS = (LATEST - EARLIEST).total_seconds()
# What the API server takes for `format: date-time`, which is more than RFC 3339 allows.
_ADMITTED = re.compile(
    r"(\d{4})-(\d\d)-(\d\d)t(\d\d):(\d\d):(\d\d)(?:.(\d+))?(?:z|([+-])(\d\d):(\d\d))(?:t|\Z)",
    re.IGNORECASE | re.ASCII,
)


def utc_now() -> datetime:
    return datetime.now(UTC)


def micro_time(moment: datetime) -> str:
    """Leases and events are refused unless the time has exactly six decimals."""
    in_utc = min(max(moment, EARLIEST), LATEST).astimezone(UTC)
    return in_utc.isoformat(timespec="microseconds").replace("+00:00", "Z")


def time_span(seconds: float) -> timedelta:
    """For a number from an object, which may be any int64."""
    return timedelta(seconds=max(-_LONGEST_SECONDS, min(_LONGEST_SECONDS, seconds)))


def later(moment: datetime, by: timedelta) -> datetime:
    """`moment + by`, kept between EARLIEST and LATEST."""
    return EARLIEST + max(timedelta(), min(LATEST - EARLIEST, moment - EARLIEST + by))


def nearest_time(text: str) -> datetime | None:
    """None unless the API server would admit it."""
    if found := _ADMITTED.match(text):
        year, month, day, hour, minute, second = map(int, found.groups()[:6])
        fraction, sign, hours, minutes = found.groups("0")[6:]
        if year == 0:
            return EARLIEST
        offset = timedelta(hours=int(hours), minutes=int(minutes)) * (-1 if sign == "-" else 1)
        micros = int(fraction[:6].ljust(6, "0"))
        with contextlib.suppress(ValueError):
            return later(datetime(year, month, day, hour, minute, second, micros, UTC), -offset)
    return None
