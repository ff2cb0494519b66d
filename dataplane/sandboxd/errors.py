"""One kind of error, which each API puts in its own words."""

import contextlib
import errno
import os
from collections.abc import Iterator
from enum import IntEnum


class Code(IntEnum):
    """The value is the HTTP status."""

    INVALID_ARGUMENT = 400
    UNAUTHENTICATED = 401
    PERMISSION_DENIED = 403
    NOT_FOUND = 404
    UNIMPLEMENTED = 405
    CONFLICT = 409
    ABORTED = 410  # no SDK retries this status, as some do a 502 or 503
    FAILED_PRECONDITION = 412
    OUT_OF_RANGE = 416
    TOO_MANY_REQUESTS = 429
    INTERNAL = 500
    UNAVAILABLE = 503
    DEADLINE_EXCEEDED = 504
    RESOURCE_EXHAUSTED = 507  # not among the statuses that the SDKs retry


class CallError(Exception):
    """Why a request failed. Each API turns it into its own kind of response."""

    def __init__(self, code: Code, message: str, headers: dict[str, str] | None = None) -> None:
        self.code = code
        self.headers = headers
        self.message = as_text(message)
        super().__init__(self.message)


def invalid(message: str) -> CallError:
    return CallError(Code.INVALID_ARGUMENT, message)


_CODES = {
    errno.ENOENT: Code.NOT_FOUND,
    errno.ENOTDIR: Code.NOT_FOUND,
    errno.EACCES: Code.PERMISSION_DENIED,
    errno.EPERM: Code.PERMISSION_DENIED,
    errno.EROFS: Code.PERMISSION_DENIED,
    errno.EEXIST: Code.CONFLICT,
    errno.ENOTEMPTY: Code.CONFLICT,
    errno.EBUSY: Code.CONFLICT,
    errno.E2BIG: Code.INVALID_ARGUMENT,
    errno.EINVAL: Code.INVALID_ARGUMENT,
    errno.EISDIR: Code.INVALID_ARGUMENT,
    errno.ELOOP: Code.INVALID_ARGUMENT,
    errno.ENAMETOOLONG: Code.INVALID_ARGUMENT,
    errno.ENOEXEC: Code.INVALID_ARGUMENT,
    errno.ENXIO: Code.INVALID_ARGUMENT,
    errno.EDQUOT: Code.RESOURCE_EXHAUSTED,
    errno.EFBIG: Code.RESOURCE_EXHAUSTED,
    errno.ENOSPC: Code.RESOURCE_EXHAUSTED,
}


@contextlib.contextmanager
def concerning(subject: str) -> Iterator[None]:
    """Turn the system's errors into CallErrors that name `subject`."""
    try:
        yield
    except OSError as error:
        cause = os.strerror(error.errno) if error.errno else str(error)
        code = _CODES.get(error.errno or 0, Code.INTERNAL)
        raise CallError(code, f"{subject or '.'}: {cause}") from None
    except RecursionError:
        raise invalid(f"{subject}: nested too deeply") from None


def as_text(name: str) -> str:
    """File names may hold any bytes, but JSON and protobuf carry only Unicode."""
    return name.encode(errors="surrogateescape").decode(errors="replace")
