"""The SandboxKey kind, and the secret that it stands for."""

import hashlib
import hmac
import re
import secrets
from datetime import datetime
from typing import Annotated

from msgspec import Meta

from api.crd.markers import INT32, immutable, limits
from api.model import Model
from api.resource import Column, Key, Resource
from api.sandboxes.idle import Span
from api.sandboxes.names import OUR_GROUP
from api.sandboxes.sandbox import AGE_COLUMN
from api.selectors import is_namespace_name, is_object_name

# Older SDKs insist on this prefix and on hex. After the random part comes NAMESPACE/NAME.
_SECRET = re.compile("e2b_[0-9a-f]{40}((?:[0-9a-f]{2}){3,127})")


class SandboxKeySpec(Model):
    sha256: Annotated[
        str, limits(maxLength=64, pattern="^[0-9a-f]{64}$"), immutable("create another key")
    ]
    """The digest of the secret, which is stored nowhere."""
    expires_at: datetime | None = None
    """When it stops working; by default never."""
    max_sandboxes: Annotated[int, Meta(ge=0), INT32] = 100
    """How many of the sandboxes that it made may exist at once, paused ones too."""
    max_snapshots: Annotated[int, Meta(ge=0), INT32] = 100
    """The same for snapshots."""
    requests_per_second: Annotated[int, Meta(ge=1), INT32] = 100
    """Of the calls that carry it, in each router replica."""
    max_lifetime: Span | None = None
    """How long after its creation a sandbox is deleted at the latest, as in 24h; by default any."""
    allow_public_traffic: bool = False
    """Whether it may create sandboxes whose ports are open to anyone."""


class SandboxKey(
    Resource,
    group=OUR_GROUP,
    version="v1alpha1",
    zero_defaults=False,
    short_names=("sbxk",),
    columns=(
        Column("Sandboxes", ".spec.maxSandboxes", "integer"),
        Column("Lifetime", ".spec.maxLifetime"),
        Column("Expires", ".spec.expiresAt"),
        AGE_COLUMN,
    ),
    rules=(
        {
            "rule": "size(self.metadata.name) < 64",
            "message": "metadata.name has at most 63 characters",
        },
    ),
):
    """A key to the E2B API, for the sandboxes of its namespace. Deleting it revokes it."""

    spec: SandboxKeySpec
    """Its digest and its limits."""

    def is_opened_by(self, secret: str) -> bool:
        return hmac.compare_digest(digest_of(secret), self.spec.sha256)

    def has_expired(self, now: datetime) -> bool:
        return self.spec.expires_at is not None and now >= self.spec.expires_at


def new_secret(key: Key) -> str:
    return f"e2b_{secrets.token_hex(20)}{f'{key.namespace}/{key.name}'.encode().hex()}"


def key_named_in(secret: str) -> Key | None:
    """A secret names its object, so another namespace gains nothing by copying the digest."""
    if not (found := _SECRET.fullmatch(secret)):
        return None
    namespace, _, name = bytes.fromhex(found[1]).decode("latin-1").partition("/")
    return Key(namespace, name) if is_namespace_name(namespace) and is_object_name(name) else None


def digest_of(secret: str) -> str:
    return hashlib.sha256(secret.encode()).hexdigest()
