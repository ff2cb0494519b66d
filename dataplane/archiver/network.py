"""A new pod's first packets are often dropped, and a resolver would wait 5 s to ask again."""

import contextlib
import socket
import threading
from urllib.parse import urlsplit

_ATTEMPTS, _PAUSE_SECONDS = 30, 0.1


def wait_for_network(endpoint: str) -> None:
    """Until any of several overlapping attempts has an answer, good or bad; 3 s at most."""
    parts, answered = urlsplit(endpoint), threading.Event()
    address = (parts.hostname, parts.port or (443 if parts.scheme == "https" else 80))

    def attempt() -> None:
        with contextlib.suppress(OSError, UnicodeError):
            socket.create_connection(address).close()
        answered.set()

    for _ in range(_ATTEMPTS):
        threading.Thread(target=attempt, daemon=True).start()
        if answered.wait(_PAUSE_SECONDS):
            return
