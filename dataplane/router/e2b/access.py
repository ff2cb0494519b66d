"""Keys, and what they are exchanged for: a sandbox's tokens, its links and its signed URLs.

A token is `NAMESPACE_KEY_EXPIRY_SIGNATURE`. The signature covers the UIDs of the claim and of the
key, so it opens that sandbox alone, and nothing once the key has been revoked.
"""

import asyncio
import base64
import contextlib
import hashlib
import hmac
import re
import secrets
import time
from collections.abc import Mapping

from api import Client, Conflict, Key, SandboxKey, Secret, SetupError
from api.clock import utc_now
from api.sandboxes.key import key_named_in
from dataplane.proxy.connections import RateLimit
from dataplane.proxy.http import ProxyError, too_many_requests
from dataplane.router.e2b.errors import not_running
from dataplane.router.e2b.records import Held
from dataplane.router.e2b.store import Store
from dataplane.router.errors import unauthenticated

# What a token is for. A link's purpose is its port.
ACCESS, TRAFFIC = "access", "traffic"

TOKEN = re.compile("([-a-z0-9]{1,63})_([-a-z0-9.]{1,63})_([0-9]{1,12})_[0-9a-f]{40}")

_ENTRY = "signing-key"
_READS_PER_SECOND = 50  # of the API server, for callers who have yet to prove anything
_SEARCHED_PER_SECOND = 20_000  # sandboxes, for signed URLs that name none
_SEARCHED_AT_ONCE = 100


async def signing_key(client: Client, key: Key) -> bytes:
    """The first replica to start puts it in the install's empty Secret."""
    while secret := await client.find(Secret, key):
        if found := secret.data.get(_ENTRY):
            return found
        with contextlib.suppress(Conflict):
            patch = {"stringData": {_ENTRY: secrets.token_hex(32)}}
            await client.patch(Secret, key, patch, if_version=secret.metadata.resource_version)
    raise SetupError(f"there is no Secret {key}, which --api-secret names", "Create it, empty.")


def caller_name(key: SandboxKey) -> str:
    return f"key:{key.namespace}/{key.name}"


class Access:
    """Each check raises ProxyError, which says nothing of what exists in another namespace."""

    def __init__(self, store: Store, secret: bytes) -> None:
        self._store, self._secret = store, secret
        self._rates = RateLimit(burst_seconds=2)

    async def by_key(self, secret: str) -> SandboxKey:
        named = key_named_in(secret := secret.strip())
        key = named and self._store.keys.store.get(named)
        if named and not (key and key.is_opened_by(secret)):
            key = await self._read_key(named)
        if not (key and key.is_opened_by(secret)):
            raise unauthenticated("The API key is missing, unknown or revoked.")
        _require_valid(key)
        if not self._rates.allows(key.uid, rate := key.spec.requests_per_second):
            raise too_many_requests(f"The key {key.name} may make {rate} calls a second.")
        return key

    def token(self, held: Held, key: SandboxKey, purpose: str, expiry: int = 0) -> str:
        return self._start_of_token(held.id, key, purpose, expiry) + self._sign(held.claim.uid)[:8]

    def _start_of_token(self, sandbox_id: str, key: SandboxKey, purpose: str, expiry: int) -> str:
        """It can be checked before any sandbox is looked up."""
        signature = self._sign(f"{purpose}/{key.uid}/{expiry}/{sandbox_id}")[:32]
        return f"{key.namespace}_{key.name}_{expiry}_{signature}"

    def _sign(self, text: str) -> str:
        return hmac.digest(self._secret, text.encode(errors="replace"), "sha256").hex()

    async def by_token(self, token: str, sandbox_id: str, purpose: str) -> tuple[Held, SandboxKey]:
        if not (parts := TOKEN.fullmatch(token)):
            raise unauthenticated("The sandbox's token is missing or wrong.")
        named, expiry = Key(parts[1], parts[2]), int(parts[3])
        key = self._store.keys.store.get(named) or await self._read_key(named)
        start = key and self._start_of_token(sandbox_id, key, purpose, expiry)
        if not (key and start and hmac.compare_digest(token[: len(start)], start)):
            raise unauthenticated("The sandbox's token is wrong, or its key has been revoked.")
        held = self._store.cached(sandbox_id)
        if held is None or held.claim.namespace != key.namespace:
            self._spend(key.namespace, _READS_PER_SECOND)
            held = await self._store.find(Key(key.namespace, sandbox_id))
        if held is None or not hmac.compare_digest(token, self.token(held, key, purpose, expiry)):
            raise not_running()
        if expiry and time.time() >= expiry:
            raise unauthenticated("The link has expired.")
        _require_valid(key)
        return held, key

    async def by_signature(
        self, query: Mapping[str, str], operation: str, sandbox_id: str, peer: str
    ) -> tuple[Held, SandboxKey]:
        """The SDKs sign a URL with the access token. In the simple form it names no sandbox."""
        expiry = query.get("signature_expiration")
        if not (
            expiry is None or (re.fullmatch("[0-9]{1,12}", expiry) and time.time() <= int(expiry))
        ):
            raise unauthenticated("The URL's signature has expired.")
        before = f"{query.get('path', '')}:{operation}:{query.get('username', '')}:"
        after = "" if expiry is None else f":{expiry}"
        # The SDK for JavaScript leaves a + unescaped.
        given = query["signature"].replace(" ", "+").encode(errors="replace")
        ids = [sandbox_id] if sandbox_id else [claim.name for claim in self._store.claims.store]
        for count, each in enumerate(ids, 1):
            if count % _SEARCHED_AT_ONCE == 0:
                self._spend(f"searches of {peer}", _SEARCHED_PER_SECOND // _SEARCHED_AT_ONCE)
                await asyncio.sleep(0)
            for held, key in self._holders_of(each):
                signed = before + self.token(held, key, ACCESS) + after
                digest = hashlib.sha256(signed.encode(errors="replace")).digest()
                if hmac.compare_digest(given, b"v1_" + base64.b64encode(digest).rstrip(b"=")):
                    _require_valid(key)
                    return held, key
        raise unauthenticated("The URL's signature is wrong, or its sandbox or key has gone.")

    def _holders_of(self, sandbox_id: str) -> list[tuple[Held, SandboxKey]]:
        if (held := self._store.cached(sandbox_id)) is None:
            return []
        keys = (self._store.keys.store.get(Key(held.claim.namespace, n)) for n in held.record.keys)
        return [(held, key) for key in keys if key]

    async def _read_key(self, named: Key) -> SandboxKey | None:
        """One that was created a moment ago may not be in the cache yet."""
        if not self._store.serves(named.namespace):
            return None
        self._spend("keys", _READS_PER_SECOND)
        return await self._store.keys.refresh(named)

    def _spend(self, budget: str, rate: int) -> None:
        if not self._rates.allows(f"unproven {budget}", rate):
            raise ProxyError(429, "TooManyReviews", "Too many unknown credentials are being tried.")


def _require_valid(key: SandboxKey) -> None:
    if key.deleting or key.has_expired(utc_now()):
        raise unauthenticated("The API key has expired, or been revoked.")
