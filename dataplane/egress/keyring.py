"""Keeps the authorities in a Secret that all replicas share, and renews them."""

import base64
import contextlib
import ssl
from datetime import timedelta

from cachetools import TTLCache

from api import AlreadyExists, Client, Conflict, Key, ObjectMeta, Secret, SetupError
from api.clock import utc_now
from api.mergepatch import diff
from api.sandboxes.egress import GATEWAY
from dataplane.egress.authority import Authority, renewed, signer_among
from dataplane.egress.targets import Target

SECRET = f"{GATEWAY}-ca"

_LEAVES_KEPT, _LEAF_SECONDS = 2000, 24 * 3600
_MAX_PAUSE_SECONDS = 30
_ATTEMPTS = 5


class Keyring:
    """Signs a certificate for each inspected host. Every replica signs with the same authority."""

    def __init__(self, client: Client, namespace: str, lifetime_seconds: float) -> None:
        self._client, self._key = client, Key(namespace, SECRET)
        self._lifetime = timedelta(seconds=lifetime_seconds)
        self._authorities: list[Authority] = []
        self._leaves: TTLCache[tuple[int, str], ssl.SSLContext] = TTLCache(
            _LEAVES_KEPT, _LEAF_SECONDS
        )
        self.pause_seconds = min(_MAX_PAUSE_SECONDS, lifetime_seconds / 30)

    @property
    def bundle(self) -> str:
        return b"".join(each.public_pem for each in self._authorities).decode()

    @property
    def expires_at(self) -> float:
        ends = (each.certificate.not_valid_after_utc.timestamp() for each in self._authorities)
        return max(ends, default=0)

    def context_for(self, target: Target) -> ssl.SSLContext:
        signer = signer_among(self._authorities, now := utc_now())
        key = (signer.certificate.serial_number, target.host)
        if (context := self._leaves.get(key)) is None:
            context = self._leaves[key] = signer.server_context(target, now)
        return context

    async def sync(self) -> None:
        for _ in range(_ATTEMPTS - 1):
            with contextlib.suppress(AlreadyExists, Conflict):  # another replica was first
                return await self._sync()
        return await self._sync()

    async def _sync(self) -> None:
        secret = await self._client.find(Secret, self._key)
        stored = secret.data if secret else {}
        try:
            authorities = renewed(
                [*map(Authority.read, stored.values())], utc_now(), self._lifetime
            )
        except (ValueError, TypeError) as error:
            raise SetupError(
                f"cannot read secret/{SECRET}: {error}", "Delete it for a new one."
            ) from None
        wanted = {
            f"{each.certificate.serial_number:x}.pem": each.private_pem for each in authorities
        }
        if secret is None:
            metadata = ObjectMeta(name=SECRET, namespace=self._key.namespace)
            await self._client.create(Secret(metadata=metadata, data=wanted))
        elif wanted.keys() != stored.keys():
            patch = diff(
                *(
                    {k: base64.b64encode(v).decode() for k, v in data.items()}
                    for data in (stored, wanted)
                )
            )
            await self._client.patch(
                Secret, self._key, {"data": patch}, if_version=secret.metadata.resource_version
            )
        self._authorities = authorities
