"""Find a credential's value, and put it in place of its placeholder."""

import base64
import binascii
import contextlib
import re
from collections.abc import Callable
from datetime import datetime, timedelta

from api import Credential, Key, Resource, SandboxPolicy, Secret
from api.sandboxes import names
from api.sandboxes.egress import PLACEHOLDER_PREFIX, SECRET_READER_ROLE
from api.sandboxes.hibernation import ARCHIVE_SECRET
from api.sandboxes.policy import first_written
from controller import Cache
from dataplane.egress.http1 import Headers
from dataplane.egress.secrets import CredentialSecrets
from dataplane.proxy.errors import ProxyError

GUARD = "sandbox-credentials"

_PLACEHOLDER = re.compile(re.escape(PLACEHOLDER_PREFIX.encode()) + rb"([A-Za-z_]\w*)")
_USABLE = re.compile(rb"[ -~]{8,8192}")
# An API server enforces a new admission policy about a second after storing it.
_GUARD_WARM_UP = timedelta(seconds=2)


class ValidatingAdmissionPolicy(
    Resource, group="admissionregistration.k8s.io", version="v1", namespaced=False
):
    pass


class ValidatingAdmissionPolicyBinding(
    Resource, group="admissionregistration.k8s.io", version="v1", namespaced=False
):
    pass


GUARD_KINDS: tuple[type[Resource], ...] = (
    ValidatingAdmissionPolicy,
    ValidatingAdmissionPolicyBinding,
)


class Unavailable(ProxyError):
    def __init__(self, credential: Credential, cause: str) -> None:
        super().__init__(
            403, "CredentialUnavailable", f"{credential.variable} has no value: {cause}"
        )


class CredentialStore:
    """Gives a credential's value, but only if admission checked who may use its Secret."""

    def __init__(self, cache: Cache, secrets: CredentialSecrets) -> None:
        self._cache, self._secrets = cache, secrets

    def was_guarded(self, obj: Resource) -> bool:
        """Whether admission has checked each write of it, and so who may use what it names."""
        since = self._guarded_since()
        return since is not None and first_written(obj) >= since

    def value(self, credential: Credential, policy: SandboxPolicy, claim: Resource | None) -> bytes:
        key = _secret_key(credential, policy, claim)
        for source in (policy, claim if credential.from_claim else None):
            if source and not self.was_guarded(source):
                raise Unavailable(credential, self._why_unguarded(source))
        if key is None:
            cause = f"its claim names no Secret in {names.SECRET}"
        elif key.name == ARCHIVE_SECRET:
            cause = f'Secret "{key.name}" opens every archive of its namespace'
        elif (secret := self._secret(credential, key)) is None:
            cause = f'there is no Secret "{key.name}" labelled {names.CREDENTIAL}=true'
        elif credential.key not in secret.data:
            cause = f'Secret "{key.name}" has no entry "{credential.key}"; see `key`'
        elif (value := _usable(secret.data[credential.key])) is None:
            cause = f'"{credential.key}" must be 8 to 8192 printable ASCII characters'
        else:
            return value
        raise Unavailable(credential, cause)

    def to_hide(
        self, credential: Credential, policy: SandboxPolicy, claim: Resource | None
    ) -> list[bytes]:
        """With the value before the last rotation, which may be valid still."""
        if (key := _secret_key(credential, policy, claim)) is None:
            return []
        versions = filter(None, [self._secret(credential, key), self._secrets.previous(key)])
        return list(
            filter(None, (_usable(each.data.get(credential.key, b"")) for each in versions))
        )

    def _secret(self, credential: Credential, key: Key) -> Secret | None:
        """Raises if we cannot tell, since a value that we do not know cannot be masked."""
        if not self._secrets.is_readable(key.namespace):
            raise Unavailable(
                credential,
                "the gateway may not read this namespace's Secrets until the controller has bound"
                f' the ClusterRole "{SECRET_READER_ROLE}" here',
            )
        return self._secrets.get(key)

    def _guarded_since(self) -> datetime | None:
        parts = [self._cache.get(kind, Key("", GUARD)) for kind in GUARD_KINDS]
        return max(part.created for part in parts if part) + _GUARD_WARM_UP if all(parts) else None

    def _why_unguarded(self, obj: Resource) -> str:
        if self._guarded_since() is None:
            return f'the admission policy "{GUARD}", or its binding, is not installed'
        return f'{obj.info.kind} "{obj.name}" predates the admission policy; create it again'


def inject_credentials(
    headers: Headers, value_for: Callable[[str, bytes], bytes]
) -> tuple[Headers, list[bytes]]:
    """`value_for(variable, header)` gives a value or refuses. Also returns the new base64."""
    encoded = []

    def swap(name: bytes, text: bytes) -> bytes:
        if (plain := _basic_login(text)) and _PLACEHOLDER.search(plain):
            encoded.append(base64.b64encode(replaced(name, plain)))
            return b"Basic " + encoded[-1]
        return replaced(name, text)

    def replaced(name: bytes, text: bytes) -> bytes:
        if len(found := _PLACEHOLDER.findall(text)) > len(set(found)):
            raise ProxyError(403, "CredentialRefused", "a header can hold each placeholder once")
        return _PLACEHOLDER.sub(lambda match: value_for(match[1].decode(), name), text)

    return [(name, swap(name, text)) for name, text in headers], encoded


def secret_named_by(claim: Resource) -> str:
    return claim.labels.get(names.SECRET) or claim.annotations.get(names.SECRET, "")


def _secret_key(
    credential: Credential, policy: SandboxPolicy, claim: Resource | None
) -> Key | None:
    name = (secret_named_by(claim) if claim else "") if credential.from_claim else credential.secret
    return Key(policy.namespace, name) if name else None


def _usable(stored: bytes) -> bytes | None:
    """A Secret made from a file has that file's line end, and perhaps a byte order mark."""
    with contextlib.suppress(UnicodeError):
        encoding = "utf-16" if stored[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig"
        if _USABLE.fullmatch(value := stored.decode(encoding).strip().encode()):
            return value
    return None


def _basic_login(text: bytes) -> bytes | None:
    with contextlib.suppress(binascii.Error):
        return base64.b64decode(text[6:]) if text[:6].lower() == b"basic " else None
    return None
