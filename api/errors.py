"""Typed errors, one for each response that a caller treats differently."""

import msgspec


class SetupError(Exception):
    """Something a person must fix. The message is one line: the cause, then the remedy."""

    def __init__(self, cause: str, remedy: str) -> None:
        self.cause = " ".join(cause.split()).rstrip(".")
        self.remedy = remedy
        super().__init__(f"{self.cause}. {remedy}")


class MalformedObject(Exception):
    """A stored object does not fit its Python type."""


class ApiError(Exception):
    """A request that the API server refused or never responded to."""

    def __init__(self, message: str, code: int = 0) -> None:
        super().__init__(message)
        self.message = message
        self.code = code


class Unauthorized(ApiError):
    """401: the credentials were not accepted, even after reloading them."""


class Forbidden(ApiError):
    """403: refused by RBAC, quota or admission."""


class NamespaceTerminating(Forbidden):
    """403: nothing can be created in a namespace that is being deleted."""


class NotFound(ApiError):
    """404: the API server has no such object."""


class NotServed(ApiError):
    """404, naming no object: the kind is unknown, or a proxy responded. It proves no deletion."""


class Conflict(ApiError):
    """409: the object changed after it was read."""


class AlreadyExists(ApiError):
    """409: the name is taken."""


class Expired(ApiError):
    """The server cannot serve this resourceVersion or continue token: list again."""


class Invalid(ApiError):
    """400, 413 or 422: the same request will never succeed."""


class TooManyRequests(ApiError):
    """429, still, after waiting as told."""


class Unavailable(ApiError):
    """A timeout, a broken connection or a 5xx. A write may have been committed all the same."""


_BY_CODE: dict[int, type[ApiError]] = {
    400: Invalid,
    401: Unauthorized,
    403: Forbidden,
    404: NotServed,
    409: Conflict,
    410: Expired,
    413: Invalid,
    422: Invalid,
    429: TooManyRequests,
}
_BY_REASON: dict[str, type[ApiError]] = {
    "AlreadyExists": AlreadyExists,
    "NamespaceTerminating": NamespaceTerminating,
    "ResourceVersionTooLarge": Expired,
}


class _Cause(msgspec.Struct):
    reason: str = ""


class _Details(msgspec.Struct):
    name: str = ""
    causes: list[_Cause] = []


class _Status(msgspec.Struct):
    message: str = ""
    reason: str = ""
    code: int = 0
    details: _Details | None = None


def error_from(body: bytes, code: int = 0) -> ApiError:
    """Build the error for a `Status` body, or for whatever a proxy sent in its place."""
    try:
        status = msgspec.json.decode(body, type=_Status)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        status = _Status(message=" ".join(body[:200].decode(errors="replace").split()))
    code = code or status.code
    causes = status.details.causes if status.details else []
    reasons = [status.reason, *(cause.reason for cause in causes)]
    by_code = Unavailable if code >= 500 else _BY_CODE.get(code, ApiError)
    if status.message.startswith("failed to create typed patch object"):
        by_code = Invalid  # an apply that does not fit the schema gets a 500
    if code == 404 and status.details and status.details.name:
        by_code = NotFound
    kind = next((_BY_REASON[reason] for reason in reasons if reason in _BY_REASON), by_code)
    return kind(status.message or f"HTTP {code}", code)
