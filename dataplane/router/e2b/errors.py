"""Errors as E2B's SDKs expect them. They choose an exception by the status, and by a few words."""

import msgspec
from aiohttp import web

from api import ApiError, Forbidden, Invalid
from dataplane.proxy.http import ProxyError


def error_response(error: ProxyError) -> web.Response:
    body = msgspec.json.encode({"code": error.status, "message": error.detail})
    # A limit on sandboxes lasts longer than an SDK would go on asking.
    final = {"Should-Retry": "false"} if error.reason == "LimitReached" else {}
    return web.Response(status=error.status, body=body, headers=error.headers | final)


def refused(detail: str) -> ProxyError:
    """For what E2B does, and we do not."""
    return ProxyError(400, "NotSupported", detail)


def limit_reached(key: str, most: int, what: str) -> ProxyError:
    return ProxyError(429, "LimitReached", f"The key {key} may have {most} {what} at once.")


def no_such(what: str, name: str) -> ProxyError:
    return ProxyError(404, "NotFound", f"The {what} {name[:100]!r} was not found.")


def not_running(cause: str = "") -> ProxyError:
    """For a call into a sandbox."""
    return ProxyError(502, "NotFound", f"The sandbox was not found{cause}")


def from_cluster(error: ApiError) -> ProxyError:
    if isinstance(error, Forbidden | Invalid):
        return ProxyError(403, "Refused", f"The cluster refused it: {error.message[:1000]}")
    return ProxyError(503, "Unverified", "The cluster's API server does not respond.")
