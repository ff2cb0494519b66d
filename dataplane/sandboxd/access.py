"""The optional token that guards every API."""

import hashlib
import hmac
from collections.abc import Mapping
from dataclasses import dataclass

from dataplane.sandboxd.errors import Code, Refused


@dataclass(frozen=True)
class Access:
    digest: bytes | None = None
    """The token's SHA-256. With none, anyone may call."""

    def check(self, headers: Mapping[str, object]) -> None:
        if self.digest is None:
            return
        scheme, _, bearer = str(headers.get("authorization", "")).partition(" ")
        # The router takes Authorization for itself, so there is a second header.
        offered = [headers.get("x-sandboxd-token"), scheme.lower() == "bearer" and bearer]
        for token in filter(None, offered):
            if hmac.compare_digest(digest_of(str(token)), self.digest):
                return
        raise Refused(Code.UNAUTHENTICATED, "the sandbox's token is missing or wrong")


def digest_of(token: str) -> bytes:
    return hashlib.sha256(token.strip().encode(errors="surrogateescape")).digest()
