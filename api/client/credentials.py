"""Keep a login fresh while tokens rotate and plugin credentials expire."""

import asyncio
import dataclasses
import math
import os
import time

import structlog

from api.client.kubeconfig import Login, load_login
from api.clock import utc_now
from api.errors import SetupError

# The kubelet replaces a projected token at least two minutes before it expires.
_REREAD_SECONDS = 60.0
_EXPIRY_MARGIN_SECONDS = 10.0
# A login that is refused, or already expired, must not run a plugin for every request.
_SHORTEST_LIFE_SECONDS = 1.0

_log = structlog.get_logger(component="credentials")


class Credentials:
    """A kubeconfig or service account, loaded at first use. Clients may share one."""

    def __init__(
        self, kubeconfig: str | os.PathLike[str] | None = None, context: str | None = None
    ) -> None:
        self._kubeconfig = os.fspath(kubeconfig) if kubeconfig else None
        self._context = context
        self._login: Login | None = None
        self._fresh_until = 0.0
        self._futile_until = 0.0
        self._loading = asyncio.Lock()

    async def current(self) -> Login:
        if self._login is None or time.monotonic() >= self._fresh_until:
            async with self._loading:
                if self._login is None or time.monotonic() >= self._fresh_until:
                    self._login = await self._load()
        return self._login

    def refused(self, login: Login) -> None:
        """The server responded 401 to this login: load it again before the next request."""
        if login is self._login:
            self._fresh_until = min(self._fresh_until, self._futile_until)

    def accepted(self) -> None:
        self._futile_until = 0.0

    async def _load(self) -> Login:
        previous = self._login
        try:
            login = await asyncio.to_thread(load_login, self._kubeconfig, self._context)
        except SetupError as error:
            if previous is None:
                raise
            _log.warning("keeping the previous credentials", error=error.cause)
            login = previous
        now = time.monotonic()
        self._fresh_until = now + max(_SHORTEST_LIFE_SECONDS, _lifetime(login))
        if previous is None:
            # `kubectl config use-context` must not change who a running controller is.
            self._context = login.context
            return login
        self._futile_until = now + _SHORTEST_LIFE_SECONDS
        if login.server != previous.server:
            _log.warning("the kubeconfig now names another server; restart to use it")
            return previous
        # Connections are pooled by TLS context, so only a new certificate gets new ones.
        same_tls = login.tls_material == previous.tls_material
        return dataclasses.replace(login, tls=previous.tls) if same_tls else login


def _lifetime(login: Login) -> float:
    if login.expires is not None:
        return (login.expires - utc_now()).total_seconds() - _EXPIRY_MARGIN_SECONDS
    return math.inf if login.from_plugin else _REREAD_SECONDS
