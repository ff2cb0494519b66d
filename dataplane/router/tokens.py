"""Scoped tokens: `VERSION.PAYLOAD.SIGNATURE`, each good for one sandbox. No I/O.

v1 is signed with a shared secret. v2 is signed with an Ed25519 key, so the router holds nothing
that could issue one.
"""

import base64
import contextlib
import hmac
import re
from dataclasses import dataclass
from pathlib import Path

import msgspec
from cryptography.exceptions import InvalidSignature, UnsupportedAlgorithm
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey, Ed25519PublicKey

from api import SetupError

_DOMAIN = "agent-sandbox/scoped-token/"
_SHORTEST_SECRET_BYTES = 32
_MAX_KEY_FILE_BYTES = 64 * 1024
_TOKEN = re.compile(r"(v[12])\.([\w-]+)\.([\w-]+)", re.ASCII)
_PEM = re.compile(rb"-----BEGIN ([A-Z ]+)-----.*?-----END \1-----", re.DOTALL)
_OTHER_KEY_FORMATS = (b"ssh-", bytes.fromhex("302a300506032b6570"))  # OpenSSH, and DER
_KEY_REMEDY = "Make one with `openssl rand -hex 32`, or `openssl genpkey -algorithm ed25519`."


class Grant(msgspec.Struct, omit_defaults=True, frozen=True):
    ns: str
    name: str
    exp: int
    uid: str = ""
    port: int = 0
    methods: tuple[str, ...] = ()
    path: str = ""

    def covers(self, port: int, method: str, path: str) -> bool:
        return (
            self.port in (0, port)
            and (not self.methods or method in self.methods)
            and self.path in ("", path.partition("?")[0])
        )


@dataclass(frozen=True)
class Keys:
    """A file holds a secret or PEM keys, never both: a public key must not pass as a secret."""

    secret: bytes = b""
    public: tuple[Ed25519PublicKey, ...] = ()
    private: Ed25519PrivateKey | None = None

    def issue(self, grant: Grant) -> str:
        signed = f"{'v2' if self.private else 'v1'}.{_encode(msgspec.json.encode(grant))}"
        message = (_DOMAIN + signed).encode()
        signature = self.private.sign(message) if self.private else self._digest(message)
        return f"{signed}.{_encode(signature)}"

    def verify(self, token: str, now: float) -> Grant | None:
        if not (parts := _TOKEN.fullmatch(token)):
            return None
        version, payload, signature = parts.groups()
        with contextlib.suppress(ValueError, msgspec.DecodeError):
            if self._signed(version, f"{_DOMAIN}{version}.{payload}".encode(), _decode(signature)):
                grant = msgspec.json.decode(_decode(payload), type=Grant)
                return grant if now < grant.exp else None
        return None

    def _signed(self, version: str, message: bytes, signature: bytes) -> bool:
        if version == "v1":
            return bool(self.secret) and hmac.compare_digest(signature, self._digest(message))
        for key in self.public:
            with contextlib.suppress(InvalidSignature):
                key.verify(signature, message)
                return True
        return False

    def _digest(self, message: bytes) -> bytes:
        return hmac.digest(self.secret, message, "sha256")


def read_keys(path: str | Path) -> Keys:
    try:
        with Path(path).open("rb") as file:
            content = file.read(_MAX_KEY_FILE_BYTES + 1)
    except OSError as error:
        raise SetupError(f"cannot read the key {path}: {error.strerror}", _KEY_REMEDY) from None
    return parse_keys(content, str(path))


def parse_keys(content: bytes, source: str) -> Keys:
    if len(content) > _MAX_KEY_FILE_BYTES:
        raise SetupError(f"{source} is too large to be a key", _KEY_REMEDY)
    content = _without_byte_order_mark(content)
    if b"-----BEGIN" in content or content.startswith(_OTHER_KEY_FORMATS):
        return _from_pem(content, source)
    if len(content.strip()) < _SHORTEST_SECRET_BYTES:
        raise SetupError(f"the secret in {source} is under 32 bytes", _KEY_REMEDY)
    return Keys(secret=content.strip())


def _without_byte_order_mark(content: bytes) -> bytes:
    with contextlib.suppress(UnicodeError):  # then it is random bytes that begin like one
        if content.startswith((b"\xff\xfe", b"\xfe\xff")) and content.decode("utf-16").isascii():
            return content.decode("utf-16").encode()
    return content.removeprefix(b"\xef\xbb\xbf")


def _from_pem(content: bytes, source: str) -> Keys:
    keys: list[object] = []
    try:
        for block in _PEM.finditer(content):
            if b"PRIVATE" in block[1]:
                keys.append(serialization.load_pem_private_key(block[0], password=None))
            else:
                keys.append(serialization.load_pem_public_key(block[0]))
    except (ValueError, TypeError, UnsupportedAlgorithm):
        keys.clear()
    public = tuple(key for key in keys if isinstance(key, Ed25519PublicKey))
    private = [key for key in keys if isinstance(key, Ed25519PrivateKey)]
    if not keys or len(public) + len(private) != len(keys):
        raise SetupError(f"{source} must hold Ed25519 keys in PEM, with no password", _KEY_REMEDY)
    return Keys(public=public, private=private[0] if private else None)


def _encode(data: bytes) -> str:
    return base64.urlsafe_b64encode(data).rstrip(b"=").decode()


def _decode(text: str) -> bytes:
    return base64.urlsafe_b64decode(text + "=" * (-len(text) % 4))
