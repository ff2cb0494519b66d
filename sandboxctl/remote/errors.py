"""What the router or a sandbox refused, and what a person can do about it."""

import os

import grpc

from api import Key, SetupError
from dataplane.router.errors import REASON_HEADER
from sandboxctl.output import printable

ROUTER_TOKEN = "SANDBOX_ROUTER_TOKEN"
RUNTIME_TOKEN = "SANDBOXD_TOKEN"

# Reasons of our own, beside the router's
NEEDS_RUNTIME_TOKEN = "NeedsRuntimeToken"
BY_RUNTIME = "ByRuntime"
_STOPPED = "Stopped"

_REMEDIES = {
    "Unauthenticated": f"The token in ${ROUTER_TOKEN} has expired, or is not for this router.",
    "Forbidden": f"The token in ${ROUTER_TOKEN} does not cover this sandbox, or this request.",
    "Suspended": "Wake it with `sandboxctl resume -n {0.namespace} sandbox/{0.name}`.",
    "Paused": "Resume it with that SDK's connect().",
    "Unreachable": "Its image must run sandboxd, or it needs `injectRuntime: true`."
    " Its policy must not be `network: none`.",
    "Interrupted": "The sandbox may have stopped, or may not be running sandboxd.",
    "TooManyRequests": "Try again when some have ended.",
    "Unverified": "Try again; if it lasts, see the router's log.",
    NEEDS_RUNTIME_TOKEN: f"Put it in ${RUNTIME_TOKEN}.",
    _STOPPED: "It may have done part of its work.",
    BY_RUNTIME: "The sandbox refused it.",
}
_OTHERWISE = "See why with `sandboxctl explain -n {0.namespace} sandbox/{0.name}`."


class Refused(Exception):
    """An error response from the router or from `sandboxd`. Its `reason` selects the remedy."""

    def __init__(self, message: str, reason: str = "Interrupted") -> None:
        super().__init__(message)
        self.reason = reason

    def explained(self, sandbox: Key) -> SetupError:
        remedy = _REMEDIES.get(self.reason, _OTHERWISE).format(sandbox)
        if self.reason == "Unauthenticated" and not os.environ.get(ROUTER_TOKEN):
            remedy = f"For your own login: export {ROUTER_TOKEN}=$(sandboxctl token --own)"
        return SetupError(printable(str(self)), remedy)


def refused_in(error: Exception) -> Refused | None:
    """None if there was no response."""
    if not isinstance(error, grpc.aio.AioRpcError):
        return None
    message = error.details() or error.code().name
    if reason := trailer(error.trailing_metadata(), REASON_HEADER):
        return Refused(message, reason)
    if error.code() is grpc.StatusCode.UNAVAILABLE:
        return None
    if error.code() is grpc.StatusCode.ABORTED:
        return Refused(message, _STOPPED)
    wants_token = error.code() is grpc.StatusCode.UNAUTHENTICATED
    return Refused(message, NEEDS_RUNTIME_TOKEN if wants_token else BY_RUNTIME)


def trailer(trailers: grpc.aio.Metadata | None, name: str) -> str:
    return str(trailers.get(name.lower()) or "") if trailers else ""
