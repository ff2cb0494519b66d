"""The router's own answers."""

import msgspec

REASON_HEADER = "X-Sandbox-Error"


class Refusal(Exception):
    """`reason` is one word, for the header, the log and the metrics."""

    def __init__(self, status: int, reason: str, detail: str) -> None:
        super().__init__(detail)
        self.status = status
        self.reason = reason
        self.detail = detail

    @property
    def body(self) -> bytes:
        return msgspec.json.encode({"detail": self.detail})

    @property
    def headers(self) -> dict[str, str]:
        headers = {"Content-Type": "application/json", REASON_HEADER: self.reason}
        if self.status in (429, 503):
            headers["Retry-After"] = "1"
        if self.status == 401:
            headers["WWW-Authenticate"] = "Bearer"
        return headers


class NotDelivered(Exception):
    """No byte of the request was sent, so it may be tried again."""


class Moved(NotDelivered):
    """The pod is no longer the one to dial."""


def bad_request(detail: str) -> Refusal:
    return Refusal(400, "BadRequest", detail)


def unauthenticated(detail: str = "unauthenticated") -> Refusal:
    return Refusal(401, "Unauthenticated", detail)


def forbidden(detail: str = "forbidden") -> Refusal:
    return Refusal(403, "Forbidden", detail)


def missing(name: str) -> Refusal:
    return Refusal(404, "NotFound", f"There is no such sandbox: {name}")


def interrupted(name: str) -> Refusal:
    return Refusal(502, "Interrupted", f"The backend sandbox broke off its answer: {name}")


def timed_out(name: str) -> Refusal:
    return Refusal(504, "Timeout", f"Timed out waiting for the backend sandbox: {name}")


def unsure(question: str) -> Refusal:
    return Refusal(503, "Unverified", f"The router cannot check {question} just now.")
