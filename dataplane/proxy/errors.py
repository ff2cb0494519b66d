"""The errors that a proxy itself responds with. Each proxy has its own wire format for them."""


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
