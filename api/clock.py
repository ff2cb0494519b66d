"""Wall-clock time as the API writes it."""

from datetime import UTC, datetime


def utc_now() -> datetime:
    return datetime.now(UTC)


def micro_time(moment: datetime) -> str:
    """Leases and events are refused unless the time has exactly six decimals."""
    return moment.astimezone(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
