"""Finds a credential's value, and puts it in place of its placeholder.

RBAC lets the gateway read Secrets only in the namespaces whose policies have credentials, so each
such namespace has a watch of its own.
"""

import asyncio
import base64
import binascii
import contextlib
import re
from collections.abc import Callable, Hashable, Iterable
from datetime import datetime, timedelta
from typing import Literal, TypeAlias
from urllib.parse import quote, unquote_to_bytes

from cachetools import TTLCache

from api import ApiError, Client, Credential, Key, Resource, SandboxPolicy, Secret, Selector
from api.sandboxes import names
from api.sandboxes.egress import PLACEHOLDER_PREFIX, SECRET_READER_ROLE
from api.sandboxes.hibernation import ARCHIVE_SECRET
from api.sandboxes.policy import first_written
from controller import Cache, Permission
from controller.process.flags import items
from dataplane.egress.http1 import Headers
from dataplane.proxy.http import ProxyError
from informers import Change, Informer, Scope

# Where a placeholder stands, with the name of that header, in lower case, or of that parameter.
Place: TypeAlias = tuple[Literal["header", "query", "elsewhere"], str]

SECRET_PERMISSION = Permission(Secret, "list", "watch")

_LABELLED = Selector.of({names.CREDENTIAL: "true"})
_OLD_VALUES_SECONDS = 3600
_FIRST_RETRY_SECONDS, _MAX_RETRY_SECONDS = 0.1, 5
GUARD = "sandbox-credentials"

_PLACEHOLDER = re.compile(re.escape(PLACEHOLDER_PREFIX.encode()) + rb"([A-Za-z_]\w*)")
_USABLE = re.compile(rb"[ -~]{8,8192}")
# An API server enforces a new admission policy about a second after storing it.
_GUARD_WARM_UP = timedelta(seconds=2)


class CredentialSecrets:
    """Starts and stops a namespace's informer as its policies gain and lose credentials."""

    def __init__(self, client: Client, cache: Cache, notify: Callable[[str], None]) -> None:
        """`notify` is called with a namespace whose Secrets have changed, or become readable."""
        self._client, self._cache, self._notify = client, cache, notify
        self._informers: dict[str, Informer[Secret]] = {}
        self._replaced: TTLCache[Key, Secret] = TTLCache(10_000, _OLD_VALUES_SECONDS)
        self._edited = asyncio.Queue[str]()
        cache.track(SandboxPolicy).subscribe(self._note_policy)

    def is_readable(self, namespace: str) -> bool:
        informer = self._informers.get(namespace)
        return informer is not None and informer.synced.is_set()

    def versions(self, key: Key) -> tuple[Secret | None, Secret | None]:
        """In a readable namespace: the Secret now, and before its last change if that is recent."""
        return self._informers[key.namespace].store.get(key), self._replaced.get(key)

    async def wait_until_readable(self, seconds: float) -> None:
        """For every namespace in use, but for so long at most: one must not hold up the others."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not self._edited.empty() or not all(map(self.is_readable, self._informers)):  # noqa: ASYNC110
                    await asyncio.sleep(_FIRST_RETRY_SECONDS)

    async def run(self) -> None:
        watches: dict[str, asyncio.Task[None]] = {}
        async with asyncio.TaskGroup() as tasks:
            while True:
                namespace = await self._edited.get()
                in_use = self._cache.lookup(SandboxPolicy, _by_namespace_if_in_use, namespace)
                if in_use and namespace not in watches:
                    informer = Informer(self._client, Secret, Scope(namespace, _LABELLED))
                    self._informers[namespace] = informer
                    watches[namespace] = tasks.create_task(self._watch(namespace, informer))
                elif namespace in watches and not in_use:
                    watches.pop(namespace).cancel()
                    del self._informers[namespace]

    async def _watch(self, namespace: str, informer: Informer[Secret]) -> None:
        await self._until_allowed(namespace)
        informer.subscribe(self._note_secret)
        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(informer.run())
            await informer.synced.wait()
            self._notify(namespace)

    async def _until_allowed(self, namespace: str) -> None:
        """The controller sees the policy when we do, so its RoleBinding is a moment behind."""
        pause = _FIRST_RETRY_SECONDS
        while True:
            with contextlib.suppress(ApiError):
                await self._client.list(Secret, namespace, _LABELLED)
                return
            await asyncio.sleep(pause)
            pause = min(2 * pause, _MAX_RETRY_SECONDS)

    def _note_secret(self, change: Change[Secret]) -> None:
        if change.old and (change.new is None or change.new.data != change.old.data):
            self._replaced[change.old.key] = change.old
        self._notify(change.versions[0].namespace)

    def _note_policy(self, change: Change[SandboxPolicy]) -> None:
        if any(map(_by_namespace_if_in_use, change.versions)):
            self._edited.put_nowait(change.versions[0].namespace)


def _by_namespace_if_in_use(policy: SandboxPolicy) -> Iterable[Hashable]:
    egress = policy.spec.egress
    return (policy.namespace,) if egress and egress.credentials else ()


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
        if not (self.was_guarded(policy) or self._is_trusted(policy, credential, key)):
            raise Unavailable(credential, self._why_unguarded(policy))
        if claim and credential.from_claim and not self.was_guarded(claim):
            raise Unavailable(credential, self._why_unguarded(claim))
        if key is None:
            cause = f"its claim names no Secret in {names.SECRET}"
        elif key.name == ARCHIVE_SECRET:
            cause = f'Secret "{key.name}" opens every archive of its namespace'
        elif (secret := self._versions(credential, key)[0]) is None:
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
        versions = filter(None, self._versions(credential, key))
        return [value for old in versions if (value := _usable(old.data.get(credential.key, b"")))]

    def _versions(self, credential: Credential, key: Key) -> tuple[Secret | None, Secret | None]:
        """Raises if we cannot tell, since a value that we do not know cannot be masked."""
        if not self._secrets.is_readable(key.namespace):
            raise Unavailable(
                credential,
                "the gateway may not read this namespace's Secrets until the controller has bound"
                f' the ClusterRole "{SECRET_READER_ROLE}" here',
            )
        return self._secrets.versions(key)

    def _is_trusted(self, policy: SandboxPolicy, credential: Credential, key: Key | None) -> bool:
        """Whoever writes the Secret can vouch for a policy that admission may not have checked."""
        if key is None or self._guarded_since() is None:
            return False
        secret = self._versions(credential, key)[0]
        listed = secret.annotations.get(names.TRUSTED_POLICIES, "") if secret else ""
        return policy.name in items(listed)

    def _guarded_since(self) -> datetime | None:
        parts = [self._cache.get(kind, Key("", GUARD)) for kind in GUARD_KINDS]
        return max(part.created for part in parts if part) + _GUARD_WARM_UP if all(parts) else None

    def _why_unguarded(self, obj: Resource) -> str:
        if self._guarded_since() is None:
            return f'the admission policy "{GUARD}", or its binding, is not installed'
        cause = f'{obj.info.kind} "{obj.name}" predates the admission policy; create it again'
        if isinstance(obj, SandboxPolicy):
            trust = f"{names.TRUSTED_POLICIES}={obj.name}"
            cause += f". Until then it can use only Secrets that are annotated {trust}"
        return cause


def inject_credentials(
    headers: Headers, value_for: Callable[[str, Place], bytes]
) -> tuple[Headers, list[bytes]]:
    """`value_for(variable, place)` gives a value or refuses. Also returns the new base64."""
    encoded = []

    def swap(name: bytes, text: bytes) -> bytes:
        if (plain := _basic_login(text)) and _PLACEHOLDER.search(plain):
            encoded.append(base64.b64encode(replaced(name, plain)))
            return b"Basic " + encoded[-1]
        return replaced(name, text)

    def replaced(name: bytes, text: bytes) -> bytes:
        if len(found := _PLACEHOLDER.findall(text)) > len(set(found)):
            raise ProxyError(403, "CredentialRefused", "a header can hold each placeholder once")
        return _PLACEHOLDER.sub(
            lambda match: value_for(match[1].decode(), ("header", name.decode().lower())), text
        )

    return [(name, swap(name, text)) for name, text in headers], encoded


def inject_into_query(target: str, value_for: Callable[[str, Place], bytes]) -> str:
    """A placeholder must be a parameter's whole value. One elsewhere in the URL is refused."""
    if not (found := _PLACEHOLDER.findall(unquote_to_bytes(target))):
        return target
    if len(found) > len(set(found)):
        raise ProxyError(403, "CredentialRefused", "a URL can hold each placeholder once")
    path, mark, query = target.partition("?")

    def filled(pair: str) -> str:
        name, _, value = pair.partition("=")
        if whole := _PLACEHOLDER.fullmatch(unquote_to_bytes(value)):
            return f"{name}={quote(value_for(whole[1].decode(), ('query', name)), safe='')}"
        return pair

    target = path + mark + "&".join(map(filled, query.split("&")))
    if stray := _PLACEHOLDER.search(unquote_to_bytes(target)):
        value_for(stray[1].decode(), ("elsewhere", ""))
    return target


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
