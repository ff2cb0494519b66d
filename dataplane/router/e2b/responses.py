"""A sandbox in E2B's words, and the filters and pages of a listing. No I/O."""

import base64
import re
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from typing import TypeVar
from urllib.parse import parse_qsl, unquote

import msgspec

from api.clock import micro_time
from api.model import Json
from dataplane.proxy.http import bad_request
from dataplane.router.e2b.pools import Size
from dataplane.router.e2b.records import Held

T = TypeVar("T")

_ENVD_VERSION = "0.6.4"  # by which the SDKs choose what to send
_NO_DOMAIN = "no-domain.invalid"  # with none, the SDKs would name a host of E2B's own
_LARGEST_PAGE = 100


def described(held: Held, size: Size, domain: str) -> Json:
    claim, record = held
    deletion = claim.spec.lifecycle.shutdown_time  # a pool's max-ttl may have set it back
    return {
        "sandboxID": held.id,
        "templateID": claim.pool_key.name,
        "alias": claim.pool_key.name,
        "clientID": "",
        "envdVersion": _ENVD_VERSION,
        "domain": domain or _NO_DOMAIN,
        "state": _state_of(held),
        "startedAt": record.started_at,
        "endAt": record.paused.at
        if record.paused
        else min(record.ends_at, deletion or record.ends_at),
        "expiresAt": deletion if record.paused else None,
        "pausedRetentionSeconds": record.retention,
        "cpuCount": size.cpu_count,
        "memoryMB": size.memory_mb,
        "diskSizeMB": size.disk_mb,
        "metadata": dict(record.metadata),
        "network": {"allowPublicTraffic": record.public},
        "lifecycle": {
            "onTimeout": "kill" if record.on_timeout == "kill" else "pause",
            "autoResume": record.auto_resume,
        },
    }


def _state_of(held: Held) -> str:
    return "paused" if held.record.paused else "running"


def matching(sandboxes: Sequence[Held], query: Mapping[str, str]) -> list[Held]:
    """The SDKs encode each of the metadata's names and values twice."""
    pairs = parse_qsl(query.get("metadata", ""), keep_blank_values=True)
    metadata = {unquote(name): unquote(value) for name, value in pairs}
    states = set(filter(None, query.get("state", "").split(","))) or {"running", "paused"}
    if states - {"running", "paused"}:
        raise bad_request("state is running, paused, or both with a comma between them.")
    try:
        text = query.get("startedAfter")
        after = msgspec.convert(text, datetime).timestamp() if text else 0
    except ValueError:
        raise bad_request("startedAfter must be a time, as in 2030-01-01T00:00:00Z.") from None
    return [
        held
        for held in sandboxes
        if metadata.items() <= held.record.metadata.items()
        and _state_of(held) in states
        and held.record.started_at.timestamp() >= after
        and query.get("template") in (None, held.claim.pool_key.name)
    ]


def page_of(
    items: Sequence[T], place_of: Callable[[T], tuple[datetime, str]], query: Mapping[str, str]
) -> tuple[list[T], dict[str, str]]:
    """With the response's headers. A page starts after an item, so changes skip and repeat none."""
    limit, order = query.get("limit", str(_LARGEST_PAGE)), query.get("order", "desc")
    if not re.fullmatch("[1-9][0-9]{0,8}", limit) or order not in ("asc", "desc"):
        raise bad_request("limit is a number above 0, and order is asc or desc.")
    try:
        last = base64.urlsafe_b64decode(query.get("nextToken", "")).decode()
    except ValueError:
        raise bad_request("nextToken is not from an earlier page.") from None
    placed = {f"{micro_time(place_of(item)[0])} {place_of(item)[1]}": item for item in items}
    is_rising, size = order == "asc", min(int(limit), _LARGEST_PAGE)
    ahead = (each for each in placed if not last or (each > last if is_rising else each < last))
    places = sorted(ahead, reverse=not is_rising)
    token = base64.urlsafe_b64encode(places[size - 1].encode()) if len(places) > size else b""
    return [placed[each] for each in places[:size]], {
        "x-next-token": token.decode()
    } if token else {}
