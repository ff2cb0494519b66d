"""Makes an Event about an object."""

import secrets
import socket

from api.clock import micro_time, utc_now
from api.core import Event, ObjectReference
from api.resource import ObjectMeta, Resource

LONGEST_NOTE_BYTES = 1024


def new_event(
    obj: Resource, type_: str, reason: str, action: str, note: str, reporter: str, suffix: str = ""
) -> Event:
    """`suffix` ends its name. By default that is random."""
    name = f"{obj.name[:230].rstrip('.-')}.{suffix or secrets.token_hex(8)}"
    return Event(
        metadata=ObjectMeta(name=name, namespace=obj.namespace or "default"),
        regarding=ObjectReference(
            api_version=obj.info.api_version,
            kind=obj.info.kind,
            namespace=obj.namespace,
            name=obj.name,
            uid=obj.uid,
        ),
        type=type_,
        reason=reason,
        action=action,
        note=note.encode(errors="replace")[:LONGEST_NOTE_BYTES].decode(errors="ignore"),
        event_time=micro_time(utc_now()),
        reporting_controller=reporter,
        reporting_instance=f"{reporter}-{socket.gethostname()}"[:128],
    )
