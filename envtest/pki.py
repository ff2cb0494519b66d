"""One throwaway certificate authority, and kubeconfigs signed by it."""

import base64
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path

import yaml
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from api.clock import utc_now
from controller.process.keyring import alternative_name
from envtest.workspace import KUBECONFIG_HEADER

CONTEXT = "agent-sandbox"

_EITHER_END = x509.ExtendedKeyUsage(
    [ExtendedKeyUsageOID.SERVER_AUTH, ExtendedKeyUsageOID.CLIENT_AUTH]
)


class Authority:
    """Keeps `<name>.crt` and `<name>.key` files in one folder."""

    def __init__(self, folder: Path, parent: "Authority | None" = None) -> None:
        """With a `parent`, it is an intermediate."""
        folder.mkdir(exist_ok=True)
        self._folder = folder
        self._key = self.new_key("ca")
        self._subject = _subject("intermediate" if parent else "agent-sandbox-py local cluster")
        self._sign("ca", self._subject, self._key, [x509.BasicConstraints(True, None)], parent)

    def certificate(self, name: str) -> Path:
        return self._folder / f"{name}.crt"

    def key(self, name: str) -> Path:
        return self._folder / f"{name}.key"

    def new_key(self, name: str) -> ec.EllipticCurvePrivateKey:
        key = ec.generate_private_key(ec.SECP256R1())
        encoded = key.private_bytes(
            serialization.Encoding.PEM,
            serialization.PrivateFormat.TraditionalOpenSSL,
            serialization.NoEncryption(),
        )
        _write_private(self.key(name), encoded)
        return key

    def issue(self, name: str, user: str, group: str = "", hosts: Sequence[str] = ()) -> None:
        signer = x509.AuthorityKeyIdentifier.from_issuer_public_key(self._key.public_key())
        extensions: list[x509.ExtensionType] = [_EITHER_END, signer]
        if hosts:
            extensions.append(x509.SubjectAlternativeName(map(alternative_name, hosts)))
        self._sign(name, _subject(user, group), self.new_key(name), extensions)

    def write_kubeconfig(self, path: Path, server: str, name: str) -> None:
        """A self-contained file that logs in with the certificate `name`."""
        cluster = {"server": server, "certificate-authority-data": _base64(self.certificate("ca"))}
        user = {
            "client-certificate-data": _base64(self.certificate(name)),
            "client-key-data": _base64(self.key(name)),
        }
        config = {
            "apiVersion": "v1",
            "kind": "Config",
            "current-context": CONTEXT,
            "contexts": [{"name": CONTEXT, "context": {"cluster": CONTEXT, "user": name}}],
            "clusters": [{"name": CONTEXT, "cluster": cluster}],
            "users": [{"name": name, "user": user}],
        }
        _write_private(path, (KUBECONFIG_HEADER + yaml.safe_dump(config, sort_keys=False)).encode())

    def _sign(
        self,
        name: str,
        subject: x509.Name,
        key: ec.EllipticCurvePrivateKey,
        extensions: list[x509.ExtensionType],
        issuer: "Authority | None" = None,
    ) -> None:
        issuer = issuer or self
        builder = x509.CertificateBuilder(
            issuer_name=issuer._subject,
            subject_name=subject,
            public_key=key.public_key(),
            serial_number=x509.random_serial_number(),
            not_valid_before=(utc_now() - timedelta(hours=1)).replace(tzinfo=None),
            not_valid_after=(utc_now() + timedelta(days=365)).replace(tzinfo=None),
        )
        identifier = x509.SubjectKeyIdentifier.from_public_key(key.public_key())
        usage = _key_usage(signs_certificates=name == "ca")
        for extension in (*extensions, identifier, usage):
            builder = builder.add_extension(extension, isinstance(extension, x509.BasicConstraints))
        signed = builder.sign(issuer._key, hashes.SHA256())
        self.certificate(name).write_bytes(signed.public_bytes(serialization.Encoding.PEM))


def _key_usage(signs_certificates: bool) -> x509.KeyUsage:
    return x509.KeyUsage(
        digital_signature=True,
        key_cert_sign=signs_certificates,
        content_commitment=False,
        key_encipherment=False,
        data_encipherment=False,
        key_agreement=False,
        crl_sign=False,
        encipher_only=False,
        decipher_only=False,
    )


def _subject(user: str, group: str = "") -> x509.Name:
    parts = {NameOID.ORGANIZATION_NAME: group, NameOID.COMMON_NAME: user}
    return x509.Name(x509.NameAttribute(oid, value) for oid, value in parts.items() if value)


def _base64(path: Path) -> str:
    return base64.b64encode(path.read_bytes()).decode()


def _write_private(path: Path, content: bytes) -> None:
    path.touch(mode=0o600)
    path.write_bytes(content)
