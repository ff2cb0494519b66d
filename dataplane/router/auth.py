"""Who may reach which sandbox."""

import asyncio
import hashlib
import hmac
import time
from collections.abc import Mapping
from typing import NamedTuple

from cachetools import TTLCache

from api import ApiError, Client, Forbidden, Key, Resource, Sandbox, SetupError
from api.client.client import collection_path
from api.model import Json
from api.sandboxes.images import SANDBOXD_PORTS
from controller import Permission
from dataplane.proxy.connections import RateLimit
from dataplane.proxy.http import ProxyError, unverified
from dataplane.router.errors import forbidden, unauthenticated
from dataplane.router.headers import OWN_AUTHORIZATION
from dataplane.router.reloading import Reloading
from dataplane.router.settings import DEFAULT_AUTHZ_MODE, Settings
from dataplane.router.targets import Target
from dataplane.router.tokens import Keys, read_keys

# What RBAC must grant. It is one verb for every method, because a GET can open a shell too.
ACCESS_VERB, ACCESS_SUBRESOURCE = "create", "proxy"

# A dual-stack listener sees the first as the third. Istio's sidecar calls from 127.0.0.6.
_OWN_LOOPBACK = ("127.0.0.1", "::1", "::ffff:127.0.0.1")
_SEND_A_TOKEN = (
    "unauthenticated: send a Kubernetes token as `Authorization: Bearer TOKEN`, of someone who may"
    f" {ACCESS_VERB} sandboxes/{ACCESS_SUBRESOURCE} (the roles edit and agent-sandbox-edit may)"
)
_BAD_TOKEN = "unauthenticated: the cluster does not accept this token, which may have expired"
_CANNOT_CHECK = "The router cannot check tokens just now."
_UNKNOWN = "invalid bearer token"  # a review's whole error, if no authenticator knows the token
_REVIEW_SECONDS = 30
_REVIEWS_KEPT = 10_000
_REVIEWS_PER_SECOND = 200
# So that no one caller, with made-up tokens or with a real one, can use them all.
_REVIEWS_OF_AN_ADDRESS, _REVIEWS_OF_A_USER = 50, 100


class TokenReview(Resource, group="authentication.k8s.io", version="v1", namespaced=False):
    pass


class SubjectAccessReview(Resource, group="authorization.k8s.io", version="v1", namespaced=False):
    pass


REVIEW_PERMISSIONS = [Permission(kind, "create") for kind in (TokenReview, SubjectAccessReview)]


class Peer(NamedTuple):
    """The client's end of a connection."""

    address: str
    is_port_forward: bool
    """The container runtime opened the connection, for someone with pods/portforward."""

    @classmethod
    def of(cls, transport: asyncio.BaseTransport) -> "Peer":
        theirs, ours = (
            (transport.get_extra_info(end) or [""])[0] for end in ("peername", "sockname")
        )
        return cls(theirs, theirs == ours and theirs in _OWN_LOOPBACK)


class Credentials(NamedTuple):
    """What a request brings. Authorization is the router's, unless the caller got in otherwise."""

    authorization: str
    own_token: str = ""
    """From the router's own header."""
    cookie_token: str = ""

    @classmethod
    def of(cls, headers: Mapping[str, str]) -> "Credentials":
        """`headers` must be readable by lower-case names."""
        own = bearer_token(headers.get(OWN_AUTHORIZATION, ""))
        return cls(headers.get("authorization", ""), own)

    @property
    def token(self) -> str:
        return self.own_token or self.cookie_token or bearer_token(self.authorization)


class Caller(NamedTuple):
    user: str = ""
    """Only if it was verified."""
    only_uid: str = ""


class Authorizer:
    """Decides, in the configured mode, whether a token may reach a target."""

    def __init__(self, settings: Settings, client: Client) -> None:
        self._mode, self._reviews = settings.authz_mode, _Reviews(client, settings)
        self._static_digest = _digest(settings.static_token) if settings.static_token else None
        if self._mode == "scoped-token":
            self._keys = Reloading(lambda: _verifying_keys(settings.authz_key_file))

    async def authorize(self, token: str, target: Target, method: str, peer: Peer) -> Caller:
        """Raises ProxyError if it may not."""
        if self._static_digest:
            if not token:
                raise unauthenticated("Missing or invalid Authorization header.")
            if not hmac.compare_digest(_digest(token), self._static_digest):
                raise unauthenticated("Invalid token.")
            return Caller()
        if self._mode == "scoped-token":
            return self._check_scoped_token(token, target, method)
        # The SDKs' tunnels cannot send a token, but the API server has checked whoever forwards.
        if self._mode == "allow-all" or (self._mode == DEFAULT_AUTHZ_MODE and peer.is_port_forward):
            return Caller()
        return await self._reviews.authorize(token, target, peer)

    async def for_sandbox(self, credentials: Credentials, target: Target, peer: Peer) -> str:
        """The Authorization of an admitted request, if it is meant for a server in the sandbox."""
        header, token = credentials.authorization, bearer_token(credentials.authorization)
        by_forwarding = self._mode == DEFAULT_AUTHZ_MODE and peer.is_port_forward
        if credentials.cookie_token:  # a browser sends an ingress's Basic login unasked
            is_free = bool(token)
        else:
            is_free = bool(credentials.own_token) or (by_forwarding and not self._static_digest)
        if not (header and is_free) or target.port in SANDBOXD_PORTS:
            return ""
        return "" if token and await self._may_be_ours(token, credentials, peer) else header

    async def _may_be_ours(self, token: str, credentials: Credentials, peer: Peer) -> bool:
        if token in (credentials.own_token, credentials.cookie_token):
            return True
        if self._static_digest:
            return hmac.compare_digest(_digest(token), self._static_digest)
        if self._mode == "scoped-token":
            keys = self._keys.current()
            return keys is None or keys.verify(token, 0) is not None
        if self._mode == "allow-all":
            return False
        verdict = await self._reviews.is_the_clusters(token, peer)
        # Whoever uses our own header has said whom Authorization is for.
        return not credentials.own_token if verdict is None else verdict

    def _check_scoped_token(self, token: str, target: Target, method: str) -> Caller:
        if (keys := self._keys.current()) is None:
            raise unverified(_CANNOT_CHECK)
        if (grant := keys.verify(token, time.time())) is None:
            raise unauthenticated()
        if Key(grant.ns, grant.name) != target.key:
            raise forbidden()
        if not grant.covers(target.port, method, target.path):
            raise forbidden()
        return Caller(only_uid=grant.uid)


class _Reviews:
    """Asks the API server who holds a token and what RBAC allows, and caches both for a while."""

    def __init__(self, client: Client, settings: Settings) -> None:
        self._client = client
        self._audiences = settings.authz_tokenreview_audiences
        # Apart, so that a flood of bad tokens pushes out no good one.
        self._users: TTLCache[bytes, Json] = TTLCache(_REVIEWS_KEPT, _REVIEW_SECONDS)
        self._rejected: TTLCache[bytes, bool] = TTLCache(_REVIEWS_KEPT, _REVIEW_SECONDS)
        self._accepted: TTLCache[bytes, bool | None] = TTLCache(_REVIEWS_KEPT, _REVIEW_SECONDS)
        self._verdicts: TTLCache[tuple[bytes, Key], bool] = TTLCache(_REVIEWS_KEPT, _REVIEW_SECONDS)
        self._rate_limit = RateLimit(burst_seconds=5)

    async def authorize(self, token: str, target: Target, peer: Peer) -> Caller:
        if not (token and token.isascii()):
            raise unauthenticated(_SEND_A_TOKEN)
        digest = _digest(token)
        user = self._users.get(digest) or await self._identify(token, digest, peer)
        if (allowed := self._verdicts.get((digest, target.key))) is None:
            allowed = self._verdicts[digest, target.key] = await self._may_reach(user, target.key)
        name = user.get("username", "")
        if not allowed:
            right = f"{ACCESS_VERB} sandboxes/{ACCESS_SUBRESOURCE}"
            raise forbidden(f"forbidden: {name} may not {right} for {target.key}")
        return Caller(user=name)

    async def is_the_clusters(self, token: str, peer: Peer) -> bool | None:
        """Whether it opens the router, or the API server. None if an authenticator failed on it."""
        if not token.isascii():
            return False
        if (digest := _digest(token)) in self._accepted:
            return self._accepted[digest]
        self._spend(f"address {peer.address}", _REVIEWS_OF_AN_ADDRESS)
        reviews = [
            await self._review(TokenReview, {"token": token, "audiences": audiences})
            for audiences in {(), tuple(self._audiences)}
        ]
        verdict: bool | None = any(each.get("authenticated") for each in reviews)
        if not verdict and any(each.get("error", _UNKNOWN) != _UNKNOWN for each in reviews):
            verdict = None
        self._accepted[digest] = verdict
        return verdict

    async def _identify(self, token: str, digest: bytes, peer: Peer) -> Json:
        if digest in self._rejected:
            raise unauthenticated(_BAD_TOKEN)
        self._spend(f"address {peer.address}", _REVIEWS_OF_AN_ADDRESS)
        status = await self._review(TokenReview, {"token": token, "audiences": self._audiences})
        for_us = not self._audiences or set(self._audiences) & set(status.get("audiences", ()))
        if not (status.get("authenticated") and for_us):
            self._rejected[digest] = True
            raise unauthenticated(_BAD_TOKEN)
        user: Json = status["user"]
        self._users[digest] = user
        return user

    async def _may_reach(self, user: Json, key: Key) -> bool:
        self._spend(f"user {user.get('username')}", _REVIEWS_OF_A_USER)
        attributes = {
            "group": Sandbox.info.group,
            "resource": Sandbox.info.plural,
            "subresource": ACCESS_SUBRESOURCE,
            "verb": ACCESS_VERB,
            "namespace": key.namespace,
            "name": key.name,
        }
        identity = {field: user.get(field) for field in ("uid", "groups", "extra")}
        spec = {"user": user.get("username"), **identity, "resourceAttributes": attributes}
        return bool((await self._review(SubjectAccessReview, spec)).get("allowed"))

    def _spend(self, budget: str, rate: int) -> None:
        if not self._rate_limit.allows(budget, rate):
            raise ProxyError(429, "TooManyReviews", "Too many new tokens are being checked.")

    async def _review(self, kind: type[Resource], spec: Json) -> Json:
        self._spend("everyone", _REVIEWS_PER_SECOND)
        try:
            path = collection_path(kind.info, None)
            status: Json = (await self._client.request("POST", path, {"spec": spec}))["status"]
        except Forbidden:
            detail = "The router may not check tokens: bind it to system:auth-delegator."
            raise unverified(detail) from None
        except ApiError:
            raise unverified(_CANNOT_CHECK) from None
        return status


def bearer_token(authorization: str) -> str:
    scheme, _, token = authorization.partition(" ")
    return token.strip() if scheme.lower() == "bearer" else ""


def _verifying_keys(path: str) -> Keys:
    keys = read_keys(path)
    if keys.private:
        raise SetupError(
            f"{path} holds a private key, and the router needs only the public one",
            "Make that with `openssl pkey -pubout`.",
        )
    return keys


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="surrogateescape")).digest()
