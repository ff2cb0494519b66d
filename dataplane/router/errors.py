"""The errors that the router itself responds with. docs/router.md lists them."""

import msgspec

from dataplane.proxy.http import ProxyError

REASON_HEADER = "X-Sandbox-Error"


class NotDelivered(Exception):
    """No byte of the request was sent, so it may be tried again."""


class NotListening(NotDelivered):
    """The pod is there, but refused the connection."""


class ServiceStarting(NotListening):
    """sandboxd is starting a service that will open the port."""


class Declined(Exception):
    """sandboxd did not open a stream."""

    def __init__(self, status: int) -> None:
        self.status = status


class Moved(NotDelivered):
    """The pod is no longer the one to dial."""


def error_body(error: ProxyError) -> bytes:
    return msgspec.json.encode({"detail": error.detail})


def error_headers(error: ProxyError) -> dict[str, str]:
    challenge = {"WWW-Authenticate": "Bearer"} if error.status == 401 else {}
    return {**error.headers, REASON_HEADER: error.reason, **challenge}


def unauthenticated(detail: str = "unauthenticated") -> ProxyError:
    return ProxyError(401, "Unauthenticated", detail)


def forbidden(detail: str = "forbidden") -> ProxyError:
    return ProxyError(403, "Forbidden", detail)


def missing(name: str) -> ProxyError:
    return ProxyError(404, "NotFound", f"There is no such sandbox: {name}")


def interrupted(name: str) -> ProxyError:
    return ProxyError(502, "Interrupted", f"The backend sandbox broke off its response: {name}")


def timed_out(name: str) -> ProxyError:
    return ProxyError(504, "Timeout", f"Timed out waiting for the backend sandbox: {name}")
