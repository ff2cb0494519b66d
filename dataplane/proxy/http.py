"""The HTTP that both proxies share: the rules on headers, and their own errors. No I/O.

Each proxy has its own wire format for those errors.
"""

MAX_HEADERS = 100
MAX_INTERIM_RESPONSES = 10

# These describe one connection, so a proxy never forwards them (RFC 9110, section 7.6.1).
_HOP_BY_HOP = frozenset(
    [
        *("connection", "keep-alive", "proxy-authenticate", "proxy-authorization"),
        *("proxy-connection", "te", "trailer", "transfer-encoding", "upgrade", "http2-settings"),
    ]
)


def hop_by_hop(connection: str) -> frozenset[str]:
    """The lower-case names of the headers that end here, given a message's Connection header."""
    if connection in ("", "keep-alive"):
        return _HOP_BY_HOP
    return _HOP_BY_HOP | {name.strip() for name in connection.lower().split(",")}


class ProxyError(Exception):
    """A request that a proxy refuses or cannot complete.

    `reason` is one word, for a response header, the log and the metrics. `detail` is a sentence
    for the client, so it must quote nothing that the upstream server said.
    """

    def __init__(self, status: int, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.status, self.reason, self.detail = status, reason, detail

    @property
    def headers(self) -> dict[str, str]:
        """The response headers that both proxies send."""
        retry = {"Retry-After": "1"} if self.status in (429, 503) else {}
        return {"Content-Type": "application/json", **retry}


def bad_request(detail: str) -> ProxyError:
    return ProxyError(400, "BadRequest", detail)


def too_many_requests(detail: str) -> ProxyError:
    return ProxyError(429, "TooManyRequests", detail)


def unverified(detail: str) -> ProxyError:
    """The proxy could not make a check, so it fails closed."""
    return ProxyError(503, "Unverified", detail)
