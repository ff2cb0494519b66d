"""Certificate authorities for a program's hosts, kept in a Secret that all replicas share.

Each lives in three thirds: it is only published, then it signs, then it is only trusted. So what
loaded the bundle once has a third of a lifetime to load it again. The first signs from its start.
"""

import contextlib
import ipaddress
import os
import ssl
from collections.abc import Sequence
from datetime import datetime, timedelta
from typing import NamedTuple, Self

import msgspec
from cachetools import TTLCache
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from api import AlreadyExists, Client, Conflict, Key, ObjectMeta, Secret, SetupError
from api.client.kubeconfig import as_file
from api.clock import utc_now
from api.mergepatch import diff

_CLOCK_SKEW = timedelta(minutes=5)
_LEAF_LIFETIME = timedelta(days=7)
_PEM = serialization.Encoding.PEM
_LEAVES_KEPT, _LEAF_SECONDS = 2000, 24 * 3600
_MAX_PAUSE_SECONDS = 30
_ATTEMPTS = 5


class Authority(NamedTuple):
    """A certificate authority: its key and its self-signed certificate."""

    key: ec.EllipticCurvePrivateKey
    certificate: x509.Certificate

    @classmethod
    def new(cls, now: datetime, lifetime: timedelta, owner: str) -> Self:
        key = ec.generate_private_key(ec.SECP256R1())
        title = f"{owner[:40]} {now:%Y-%m-%d} {os.urandom(4).hex()}"
        name = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, title)])
        # It signs certificates and revocation lists, and nothing else.
        usage = x509.KeyUsage(False, False, False, False, False, True, True, False, False)
        draft = _draft(name, name, key, now, now + lifetime)
        for extension in (x509.BasicConstraints(ca=True, path_length=0), usage):
            draft = draft.add_extension(extension, critical=True)
        return cls(key, draft.sign(key, hashes.SHA256()))

    @classmethod
    def read(cls, pem: bytes) -> Self:
        """Raises ValueError."""
        key = serialization.load_pem_private_key(pem, None)
        certificate = x509.load_pem_x509_certificate(pem)
        if (
            not isinstance(key, ec.EllipticCurvePrivateKey)
            or key.public_key() != certificate.public_key()
        ):
            raise ValueError("the key is not the certificate's own elliptic-curve key")
        return cls(key, certificate)

    @property
    def public_pem(self) -> bytes:
        return self.certificate.public_bytes(_PEM)

    @property
    def private_pem(self) -> bytes:
        return _pem_of(self.key) + self.public_pem

    @property
    def born(self) -> datetime:
        return self.certificate.not_valid_before_utc + _CLOCK_SKEW

    def share_lived(self, now: datetime) -> float:
        return (now - self.born) / (self.certificate.not_valid_after_utc - self.born)

    def server_context(self, host: str, now: datetime) -> ssl.SSLContext:
        key = ec.generate_private_key(ec.SECP256R1())
        ends = min(now + _LEAF_LIFETIME, self.certificate.not_valid_after_utc)
        subject = x509.Name([x509.NameAttribute(NameOID.COMMON_NAME, host[-64:])])
        draft = _draft(subject, self.certificate.subject, key, now, ends)
        for extension in (
            x509.SubjectAlternativeName([alternative_name(host)]),
            x509.ExtendedKeyUsage([ExtendedKeyUsageOID.SERVER_AUTH]),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(self.key.public_key()),
        ):
            draft = draft.add_extension(extension, critical=False)
        leaf = draft.sign(self.key, hashes.SHA256())
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.set_alpn_protocols(["http/1.1"])
        context.num_tickets = 0
        with as_file(_pem_of(key) + leaf.public_bytes(_PEM)) as path:
            context.load_cert_chain(path)
        return context


def renewed(
    authorities: Sequence[Authority], now: datetime, lifetime: timedelta, owner: str = ""
) -> list[Authority]:
    """Oldest first."""
    alive = sorted(
        (each for each in authorities if each.share_lived(now) < 1), key=lambda each: each.born
    )
    if not alive or alive[-1].share_lived(now) >= 1 / 3:
        alive.append(Authority.new(now, lifetime, owner))
    return alive


def signer_among(authorities: Sequence[Authority], now: datetime) -> Authority:
    """After an outage an old one signs on, until its successor has been published for a while."""
    oldest_first = [each for each in authorities if each.share_lived(now) < 1] or authorities[-1:]
    settled = [each for each in oldest_first if each.share_lived(now) >= 1 / 3]
    return settled[-1] if settled else oldest_first[0]


def _draft(
    subject: x509.Name,
    issuer: x509.Name,
    key: ec.EllipticCurvePrivateKey,
    now: datetime,
    ends: datetime,
) -> x509.CertificateBuilder:
    return (
        x509.CertificateBuilder()
        .subject_name(subject)
        .issuer_name(issuer)
        .public_key(key.public_key())
        .serial_number(x509.random_serial_number())
        .not_valid_before(now - _CLOCK_SKEW)
        .not_valid_after(ends)
        .add_extension(x509.SubjectKeyIdentifier.from_public_key(key.public_key()), critical=False)
    )


def alternative_name(host: str) -> x509.GeneralName:
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _pem_of(key: ec.EllipticCurvePrivateKey) -> bytes:
    return key.private_bytes(_PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption())


class Keyring:
    """Signs a certificate for each host. Every replica signs with the same authority."""

    def __init__(self, client: Client, secret: Key, lifetime_seconds: float) -> None:
        self._client, self._key = client, secret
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

    def context_for(self, host: str) -> ssl.SSLContext:
        signer = signer_among(self._authorities, now := utc_now())
        key = (signer.certificate.serial_number, host)
        if (context := self._leaves.get(key)) is None:
            context = self._leaves[key] = signer.server_context(host, now)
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
                [*map(Authority.read, stored.values())],
                utc_now(),
                self._lifetime,
                self._key.name.removesuffix("-ca"),
            )
        except (ValueError, TypeError) as error:
            raise SetupError(
                f"cannot read secret/{self._key.name}: {error}", "Delete it for a new one."
            ) from None
        wanted = {
            f"{each.certificate.serial_number:x}.pem": each.private_pem for each in authorities
        }
        if secret is None:
            metadata = ObjectMeta(name=self._key.name, namespace=self._key.namespace)
            await self._client.create(Secret(metadata=metadata, data=wanted))
        elif wanted.keys() != stored.keys():
            patch = diff(msgspec.to_builtins(dict(stored)), msgspec.to_builtins(wanted))  # base64
            await self._client.patch(
                Secret, self._key, {"data": patch}, if_version=secret.metadata.resource_version
            )
        self._authorities = authorities
